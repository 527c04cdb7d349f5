"""Lets a Hydra node configure a model that is written for flags, presets included."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from fairseq_plugins.adapters.config_adapter import flag_types
from fsdp_mt.errors import OptionError, suggest

_ACCEPTED: dict[type, Any] = {bool: bool, int: int, float: int | float}


def complete_node(
    node: DictConfig, model_class: Any, architecture: Callable[[argparse.Namespace], None]
) -> None:
    """Check the node's keys against the model's flags, and fill in the architecture's defaults.

    `encoder.layers`, as in fairseq's dataclass, and `encoder_layers` are the same key.
    """
    types = option_types(model_class)
    given = flatten(OmegaConf.to_container(node, resolve=True))
    args = argparse.Namespace(_name=given.pop("_name", None))
    for key, value in given.items():
        if key not in types:
            raise OptionError(f"There is no option model.{key}.{suggest(key, types)}")
        if value is not None and not isinstance(value, _ACCEPTED.get(types[key], object)):
            raise OptionError(f"model.{key} takes {types[key].__name__} values, not {value!r}.")
        setattr(args, key, value)
    architecture(args)
    # fairseq's trainer compares this with 0, and a node gives None for a key that it lacks.
    vars(args).setdefault("base_layers", 0)

    with open_dict(node):
        for key in set(node) - set(vars(args)):
            del node[key]
        node.update(vars(args))


@functools.cache
def option_types(model_class: Any) -> dict[str, Any]:
    """The type of each of the model's flags, by its key."""
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS, add_help=False)
    model_class.add_args(parser)
    # Presets set decoder_input_dim, but no flag does.
    return {"decoder_input_dim": int, **flag_types(parser)}


def flatten(options: dict[str, Any]) -> dict[str, Any]:
    """Turn `{"encoder": {"layers": 2}}` into `{"encoder_layers": 2}`. Later keys win."""
    flat: dict[str, Any] = {}
    for key, value in options.items():
        if isinstance(value, dict):
            flat |= {f"{key}_{inner}": item for inner, item in value.items()}
        else:
            flat[key] = value
    return flat
