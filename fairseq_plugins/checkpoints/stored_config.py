"""The config inside a checkpoint, which is data from elsewhere and must never be run."""

import argparse
import ast
import re
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from fairseq_plugins.config.nodes import as_dict
from fsdp_mt.errors import CheckpointError

# The options whose text fairseq 0.12.2 hands to `eval`.
_EVALUATED = re.compile(
    r"adaptive_(softmax|input)_cutoff|(.+_)?xformers_att_config|left_pad_(source|target)"
    r"|(en|de)coder_(layers|attention|kernel_size_list)|self_attention|gated_attention"
    r"|project_input|downsample|pretrained|character_filters|conv_(feature|aggregator)_layers"
    r"|pipeline_(.+_)?(balance|devices)|.+_betas|adafactor_eps|wer_args"
)
# Literals, and the sums and repeats of them that fairseq's presets have: "[(512, 3)] * 20".
_HARMLESS = (
    *(ast.Expression, ast.Constant, ast.Tuple, ast.List, ast.Dict, ast.Load),
    *(ast.UnaryOp, ast.USub, ast.BinOp, ast.Add, ast.Sub, ast.Mult),
)


def stored_options(state: Mapping[str, Any], node: str) -> dict[str, Any]:
    """One node of the run's config, whether the run was configured by flags or by Hydra."""
    cfg = state.get("cfg")
    return as_dict((cfg.get(node) if cfg else None) or state.get("args"))


def sanitize_config(state: Mapping[str, Any], path: str | Path) -> None:
    """Forget the stored `user_dir`, and refuse code where fairseq would evaluate a literal."""
    for options in _nodes([state.get("cfg"), state.get("args")]):
        for key, value in options.items():
            if key == "user_dir":
                options[key] = None
            elif isinstance(value, str) and _EVALUATED.fullmatch(str(key)) and _is_code(value):
                raise CheckpointError(
                    f"{path} gives the option {key} as {value[:80]!r}, which fairseq would run as "
                    "code. Only literal values are read there."
                )


def _nodes(value: Any) -> Iterator[MutableMapping[Any, Any]]:
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    if isinstance(value, MutableMapping):
        yield value
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        yield from _nodes(item)


def _is_code(text: str) -> bool:
    try:
        tree = ast.parse(text.strip() or "None", mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return True  # it may be an interpolation, and so stand for anything
    return not all(isinstance(node, _HARMLESS) for node in ast.walk(tree))
