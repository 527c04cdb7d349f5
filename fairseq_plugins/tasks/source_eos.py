"""`--keep-source-eos`: sources end as mBART-25's do, in EOS and then the language's token.

fairseq's multilingual task can only put that token in the place of the last EOS, so it gets two.
"""

from typing import Any

from fairseq.data import AppendTokenDataset
from fairseq.data.multilingual.multilingual_data_manager import MultilingualDatasetManager


class EosKeepingManager(MultilingualDatasetManager):
    def src_dataset_tranform_func(
        self, src_lang: str, tgt_lang: str, dataset: Any, spec: str | None = None
    ) -> Any:
        if spec is None:
            return dataset
        return AppendTokenDataset(dataset, self.get_source_dictionary(src_lang).eos())
