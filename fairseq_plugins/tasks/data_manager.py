"""fairseq's loader of multilingual data, as `fsdp_translation` needs it."""

from typing import Any

from fairseq.data import AppendTokenDataset
from fairseq.data.multilingual.multilingual_data_manager import MultilingualDatasetManager

from fairseq_plugins.data.open_files import file_limit_problems
from fsdp_mt.errors import DataError


class DataManager(MultilingualDatasetManager):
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
