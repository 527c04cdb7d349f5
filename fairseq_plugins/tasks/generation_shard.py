"""`--num-shards` and `--shard-id`, which `fairseq-generate` accepts but doesn't read."""

from dataclasses import dataclass

import numpy as np

from fairseq_plugins.config.nodes import Node, get_option
from fsdp_mt.errors import OptionError


@dataclass(frozen=True)
class GenerationShard:
    count: int = 1
    number: int = 0

    @classmethod
    def read(cls, dataset: Node) -> "GenerationShard":
        count, number = (get_option(dataset, name) for name in ("num_shards", "shard_id"))
        if count is None:
            return cls()
        if not 0 <= number < count:
            raise OptionError(
                f"--shard-id must be at least 0 and below --num-shards {count}, not {number}."
            )
        return cls(count, number)

    def select(self, indices: np.ndarray) -> np.ndarray:
        """By line and not by batch, so that the shards' jobs may differ in their batch sizes."""
        if self.count == 1:
            return indices
        own = indices[indices % self.count == self.number]
        if not len(own):
            raise OptionError(
                f"Shard {self.number} has none of the {len(indices):,} sentences. "
                "Lower --num-shards."
            )
        return own
