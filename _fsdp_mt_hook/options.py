"""The `fsdp` config node. It lives here because Hydra needs it before any user dir is read."""

from dataclasses import dataclass, field
from typing import Optional


@dataclass
class FsdpOptions:
    """Each field's metadata holds the arguments of its command-line flag."""

    freeze: Optional[str] = field(
        default=None,
        metadata={
            "flag": "--freeze",
            "metavar": "REGEX",
            "help": "do not train the parameters in whose name this pattern is found",
        },
    )
    recompute_policy: Optional[str] = field(
        default=None,
        metadata={
            "flag": "--recompute-policy",
            "metavar": "POLICY",
            "help": "all, every:N (every N-th layer) or selective (keep the matmuls' results); "
            "implies --checkpoint-activations",
        },
    )
    row_width: int = field(
        default=0,
        metadata={
            "flag": "--row-width",
            "type": int,
            "metavar": "N",
            "help": "pack several sentences into each row of N tokens, so that micro-batches have "
            "a static shape; 0 is off",
        },
    )
    keep_on_device: str = field(
        default="none",
        metadata={
            "flag": "--keep-on-device",
            "metavar": "WHAT",
            "help": "what stays on the device between an update's micro-batches: none, shards "
            "(this rank's weights and gradients) or whole (all of them)",
        },
    )
    cuda_graph: bool = field(
        default=False,
        metadata={
            "flag": "--cuda-graph",
            "action": "store_true",
            "help": "replay each micro-batch as one CUDA graph; implies rows and "
            "--keep-on-device whole",
        },
    )
    compile_layers: bool = field(
        default=False,
        metadata={
            "flag": "--compile-layers",
            "action": "store_true",
            "help": "run each layer through torch.compile, for its fused kernels; implies rows",
        },
    )
    deterministic: bool = field(
        default=False,
        metadata={
            "flag": "--deterministic",
            "action": "store_true",
            "help": "use only kernels that give bitwise identical results from run to run",
        },
    )
    trace: bool = field(
        default=False,
        metadata={
            "flag": "--fsdp-trace",
            "action": "store_true",
            "help": "log each FSDP state transition and collective, on every rank",
        },
    )
    timeout: float = field(
        default=1800.0,
        metadata={
            "flag": "--fsdp-timeout",
            "type": float,
            "metavar": "SECONDS",
            "help": "end the job when a rank has waited this long for the others",
        },
    )
    shard_group_size: Optional[int] = field(
        default=None,
        metadata={
            "flag": "--shard-group-size",
            "type": int,
            "metavar": "N",
            "help": "shard within each group of N consecutive ranks, such as those of one machine, "
            "and replicate across the groups",
        },
    )
    trust_checkpoint: bool = field(
        default=False,
        metadata={
            "flag": "--trust-checkpoint",
            "action": "store_true",
            "help": "load checkpoints that hold pickled objects, which can run any code",
        },
    )
