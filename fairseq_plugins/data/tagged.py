"""A corpus whose sentences can be told from other corpora's by their ids."""

from typing import Any

from fairseq.data import BaseWrapperDataset


class TaggedDataset(BaseWrapperDataset):
    def __init__(self, dataset: Any, id_offset: int) -> None:
        super().__init__(dataset)
        self.id_offset = id_offset

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = self.dataset[index]
        return item | {"id": int(item["id"]) + self.id_offset}

    def collater(self, samples: list[Any], **options: Any) -> Any:
        return self.dataset.collater(samples, **options)
