"""fairseq's loader of multilingual data, as `fsdp_translation` needs it."""

import logging
from typing import Any

from fairseq.data import AppendTokenDataset
from fairseq.data.multilingual.multilingual_data_manager import (
    MultilingualDatasetManager,
    load_sampling_weights,
)

from fairseq_plugins.data.open_files import file_limit_problems
from fairseq_plugins.tasks.generating.decoding_task import room_for_source
from fsdp_mt.errors import DataError, OptionError

logger = logging.getLogger(__name__)


class DataManager(MultilingualDatasetManager):
    _source_spec: str | None = None  # of the corpus that is being loaded

    def load_a_dataset(self, *args: Any, **kwargs: Any) -> Any:
        self._source_spec = kwargs["langtok_spec"][0]
        return super().load_a_dataset(*args, **kwargs)

    def load_lang_dataset(self, *args: Any, **kwargs: Any) -> Any:
        """fairseq truncates a source and then adds its token, so it is too long and is skipped."""
        kwargs["max_source_positions"] = room_for_source(self.args, self._source_spec)
        return super().load_lang_dataset(*args, **kwargs)

    def get_sampling_ratios(self, corpora: Any, datasets: Any, *args: Any, **kwargs: Any) -> Any:
        path, keys = self.args.sampling_weights_from_file, [key for key, _ in datasets]
        if weights := load_sampling_weights(path) if path else self.args.sampling_weights:
            option = "--sampling-weights" + "-from-file" * bool(path)
            if absent := [key for key in keys if key not in weights]:
                raise OptionError(f"{option} has no weight for {', '.join(absent)}. Give each one.")
            if unused := [key for key in weights if key not in keys]:
                logger.warning("%s names %s, which the run lacks.", option, ", ".join(unused))
        return super().get_sampling_ratios(corpora, datasets, *args, **kwargs)

    def get_split_data_param_list(self, split: str, *args: Any, **kwargs: Any) -> Any:
        found = self.get_split_num_data_shards(split)
        if absent := [pair for pair in self.lang_pairs if f"main:{pair}" not in found]:
            raise DataError(
                f"{self.args.data} has no binarized {split} data for {', '.join(absent)}. Prepare "
                "it, or choose other directions with --lang-pairs, or with -s and -t."
            )
        corpora = super().get_split_data_param_list(split, *args, **kwargs)
        if self.args.path:  # a training run has checked all its splits together
            for problem in file_limit_problems(len(corpora), batches=0):
                raise DataError(problem)
        return corpora

    def src_dataset_tranform_func(
        self, src_lang: str, tgt_lang: str, dataset: Any, spec: str | None = None
    ) -> Any:
        """With `--keep-source-eos`, a source ends in EOS and its language's token, as in mBART-25.

        fairseq can only put that token in the place of the last EOS, so the source gets two.
        """
        if self.args.keep_source_eos and spec:
            return AppendTokenDataset(dataset, self.get_source_dictionary(src_lang).eos())
        return super().src_dataset_tranform_func(src_lang, tgt_lang, dataset, spec)
