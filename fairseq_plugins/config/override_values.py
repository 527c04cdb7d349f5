"""Sets one key of a recipe's config, with the override's text read as that key needs it."""

import json
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from _fsdp_mt_hook.composing import node_of, takes_text
from fairseq_plugins.config.overrides import as_text, as_value, entries_of
from fsdp_mt.errors import OptionError, suggest

_GROUPS = ["memory", "precision"]

# These have no declared type. All that is in them is a name or a path.
_NAMES = {
    *("task.lang_pairs", "task.langs", "task.extra_symbols", "task.langtoks_specs"),
    "task.tagged_corpora",
}
_NAMES_BY_KIND = {"task.langtoks", "task.extra_data", "task.extra_lang_pairs"}
# Those that fairseq keeps as text, each with the way to write that.
_WRITERS = {
    "task.eval_bleu_args": json.dumps,
    "task.eval_bleu_detok_args": json.dumps,
    "checkpoint.optimizer_overrides": repr,
    "common_eval.model_overrides": repr,
}
_MAPPINGS = {"task.sampling_weights", "task.corpus_weights", *_NAMES_BY_KIND, *_WRITERS}


def value_for(cfg: DictConfig, key: str, text: str) -> Any:
    if key.startswith("distributed_training.pipeline_") and isinstance(as_value(text), list):
        return str(as_value(text))  # fairseq keeps these lists as text
    if not takes_text(cfg, key):
        return as_value(text, key in _NAMES or _mapping_of(key) in _NAMES_BY_KIND)
    if key in _WRITERS and entries_of(text) is not None:
        return _WRITERS[key](as_value(text))
    return as_text(text)


def set_known(cfg: DictConfig, key: str, text: str) -> None:
    """Refuse a key that the config lacks, unless it is an entry of an option's mapping."""
    value, known = value_for(cfg, key, text), list(_keys(OmegaConf.to_container(cfg)))
    if (mapping := _mapping_of(key)) in known and mapping != key:
        key, value = mapping, _with_entry(cfg, mapping, key.removeprefix(f"{mapping}."), value)
    if key not in known:
        same_leaf = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
        hint = f" Did you mean {same_leaf[0]}?" if same_leaf else suggest(key, known + _GROUPS)
        raise OptionError(f"There is no option {key}.{hint}")
    if OmegaConf.is_list(_select(cfg, key)) and isinstance(value, int | float):
        value = [value]  # optimization.lr=0.001
    try:
        # A component's node is closed by itself, even to the keys of a value that is a mapping.
        with open_dict(cfg), open_dict(node_of(cfg, key)):
            OmegaConf.update(cfg, key, value, merge=False)
    except OmegaConfBaseException as error:
        raise OptionError(f"{key} can't be {value!r}: {reason_of(error)}") from error


def reason_of(error: BaseException) -> str:
    """The innermost cause, without OmegaConf's lines of details."""
    text = str(error.__cause__ or error)
    return " ".join(text.split("\n\tfull_key")[0].split())


def _mapping_of(key: str) -> str:
    """The option that takes a mapping, if the key is that or lies in it."""
    option = ".".join(key.split(".")[:2])
    return option if option in _MAPPINGS else ""


def _with_entry(cfg: DictConfig, key: str, name: str, value: Any) -> Any:
    earlier = _select(cfg, key) or {}
    if isinstance(earlier, str):
        earlier = as_value(earlier)
    elif OmegaConf.is_config(earlier):
        earlier = OmegaConf.to_container(earlier)
    if not isinstance(earlier, dict):
        raise OptionError(f"Can't set {key}.{name}, because {key} is {earlier!r} and no mapping.")
    changed = earlier | {name: value}
    return _WRITERS[key](changed) if takes_text(cfg, key) else changed


def _select(cfg: DictConfig, key: str) -> Any:
    return OmegaConf.select(cfg, key, throw_on_missing=False)


def _keys(node: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in node.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}.")
