"""Writes a run's config as a recipe, with every key at the value that the run uses."""

import contextlib
import dataclasses
import json
import re
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import yaml
from fairseq import models
from fairseq.dataclass.configs import FairseqConfig
from fairseq.models.transformer import TransformerConfig, TransformerModelBase
from fairseq.registry import REGISTRIES
from fairseq.tasks import TASK_DATACLASS_REGISTRY
from omegaconf import DictConfig, OmegaConf

from fairseq_plugins.config.flat_options import complete_node, flatten, option_types
from fairseq_plugins.config.modes import fsdp_options
from fairseq_plugins.config.nodes import as_dict, get_option
from fsdp_mt.errors import OptionError

_FIRST = [
    *("task", "model", "criterion", "optimizer", "lr_scheduler", "optimization", "dataset"),
    *("checkpoint", "distributed_training", "fsdp", "common"),
]
_SCHEMAS = {field.name: field.type for field in dataclasses.fields(FairseqConfig)}

_Options = dict[str, Any]


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    """It also quotes text like `1e3`, which only OmegaConf takes for a number."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d_.]+[eE][-+]?\d+$"), list("-+.0123456789")
)


def recipe_text(cfg: DictConfig) -> str:
    """The config may be a recipe's, Hydra's or that of a command's flags."""
    nodes = {name: _options(cfg, name) for name in dict.fromkeys([*_FIRST, *_SCHEMAS])}
    sections = []
    for name, options in nodes.items():
        if options:
            comments = dict(_comments(name, nodes))
            written = {key: value for key, value in options.items() if key not in comments}
            lines = [f"  # {key}: {comment}\n" for key, comment in comments.items()]
            text = yaml.dump({name: written}, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
            sections.append(text + "".join(lines))
    return "\n".join(sections)


def _options(cfg: DictConfig, name: str) -> _Options:
    node = get_option(cfg, name)
    if name == "fsdp":
        options = dataclasses.asdict(fsdp_options(cfg))
    elif isinstance(node, str):
        options = {"_name": node}
    elif name == "model":
        options = _model_options(node)
        if fsdp_options(cfg).recompute_policy:
            options["checkpoint_activations"] = True
    else:
        options = as_dict(node)
    chosen = options.pop("_name", None)
    # Flags can leave tuples, enums and any other objects.
    return json.loads(json.dumps(({"_name": chosen} if chosen else {}) | options, default=str))


def _model_options(node: DictConfig | Namespace | None) -> _Options:
    options = as_dict(node)
    if not (model_class := _model_with_flags(name := options.get("_name"))):
        return options
    if isinstance(node, DictConfig):  # under plain Hydra, the preset has yet to be applied
        completed = OmegaConf.create(options)
        # It is for the run to refuse a key or to take it, and a user's preset may need a real node.
        with contextlib.suppress(OptionError, AttributeError):
            complete_node(completed, model_class, models.ARCH_CONFIG_REGISTRY[name])
        options = as_dict(completed)
    if issubclass(model_class, TransformerModelBase):
        options = flatten(dataclasses.asdict(TransformerConfig())) | options
    # A Namespace has all of the command's flags.
    known = option_types(model_class)
    return {"_name": name} | {key: options[key] for key in known if key in options}


def _model_with_flags(name: Any) -> Any:
    """The architecture's class, unless a dataclass has its options."""
    has_dataclass = models.ARCH_MODEL_NAME_REGISTRY.get(name) in models.MODEL_DATACLASS_REGISTRY
    return None if has_dataclass else models.ARCH_MODEL_REGISTRY.get(name)


def _comments(name: str, nodes: dict[str, _Options]) -> Iterator[tuple[str, str]]:
    """The keys that must stay unset, each with what to say in its place.

    With `optimizer.lr` written out, a change to the recipe's `optimization.lr` would do nothing.
    """
    options = nodes[name]
    for key, field in getattr(_schema(name, options), "__dataclass_fields__", {}).items():
        if key in options and (leader := re.fullmatch(r"\$\{(\w+)\.(\w+)\}", str(field.default))):
            value = nodes.get(leader[1], {}).get(leader[2])
            if str(value) == str(options[key]):  # a flag's value may still be text
                yield key, f"{json.dumps(value)}  # follows {leader[1]}.{leader[2]}"
    if name == "model" and (model_class := _model_with_flags(options.get("_name"))):
        for key in option_types(model_class):
            if key not in options and key != "decoder_input_dim":
                yield key, " # the model decides"


def _schema(name: str, options: _Options) -> Any:
    chosen = options.get("_name")
    if name == "model":
        return models.MODEL_DATACLASS_REGISTRY.get(models.ARCH_MODEL_NAME_REGISTRY.get(chosen))
    if name == "task":
        return TASK_DATACLASS_REGISTRY.get(chosen)
    if name in REGISTRIES:
        return REGISTRIES[name]["dataclass_registry"].get(chosen)
    return _SCHEMAS.get(name)
