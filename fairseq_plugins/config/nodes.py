"""Reads and writes a node of fairseq's config, which is a Hydra node, a Namespace or None."""

import copy
from argparse import Namespace
from collections.abc import Mapping
from typing import Any, TypeAlias

from omegaconf import DictConfig, OmegaConf, open_dict

Node: TypeAlias = DictConfig | Namespace | None


def flag(name: str) -> str:
    """The command-line flag of an option."""
    return "--" + name.replace("_", "-")


def get_option(node: Node, key: str) -> Any:
    """The option's value, or None if the node has none."""
    if isinstance(node, DictConfig):
        return node[key] if key in node else None  # noqa: SIM401 (get raises on "???")
    return getattr(node, key, None)


def set_option(node: Node, key: str, value: Any) -> None:
    if isinstance(node, DictConfig):
        with open_dict(node):
            node[key] = value
    else:
        setattr(node, key, value)


def as_dict(node: Node | Mapping[str, Any]) -> dict[str, Any]:
    """All of the node's options, as plain values."""
    if OmegaConf.is_config(node):
        return OmegaConf.to_container(node, resolve=True, enum_to_str=True)
    return dict(vars(node) if isinstance(node, Namespace) else node or {})


def set_options(cfg: DictConfig, values: Mapping[str, Any]) -> None:
    """By keys like `common.bf16`."""
    for key, value in values.items():
        node, option = key.split(".")
        set_option(cfg[node], option, value)


def config_with(cfg: DictConfig, values: Mapping[str, Any]) -> DictConfig:
    """The config with these options changed. The original stays as it is."""
    changed = copy.deepcopy(cfg) if values else cfg
    set_options(changed, values)
    return changed
