"""Composes a Hydra recipe with its overrides."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from fairseq import models, utils
from fairseq.dataclass.initialize import add_defaults, hydra_init
from fairseq.registry import REGISTRIES
from fairseq.tasks import TASK_DATACLASS_REGISTRY
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from _fsdp_mt_hook.composing import BASE, RecipeLoader
from _fsdp_mt_hook.folders import recipes_dir
from fairseq_plugins.adapters.config_adapter import create_config_search_path
from fairseq_plugins.config.flat_options import complete_node, flatten, option_types
from fairseq_plugins.config.override_values import reason_of, set_known, value_for
from fairseq_plugins.config.overrides import (
    Override,
    as_text,
    as_value,
    entries_of,
    parse_override,
    several_choices,
)
from fsdp_mt.errors import OptionError, suggest

# The nodes whose keys depend on the `_name` in them.
_COMPONENTS = ("task", "model", "criterion", "optimizer", "lr_scheduler", "bpe", "tokenizer")

# Takes the config and the overrides that are yet to be set, by keys like `task.data`.
ModelFiller = Callable[[DictConfig, Mapping[str, Any]], None]


def compose(recipe: Path, overrides: Sequence[str], fill_model: ModelFiller) -> DictConfig:
    """The full config. Unlike in Hydra, any valid key can be set without `+`, and no other.

    Args:
        fill_model: may fill in the `model` node, before the components are completed.
    """
    try:
        return _compose(recipe, overrides, fill_model)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise OptionError(f"Can't compose {recipe.name}: {reason_of(error)}") from error
    except OptionError as error:
        for override in map(parse_override, overrides):
            if override.is_sweep and repr(override.text) in str(error):
                raise several_choices(override) from error
        raise


def _compose(recipe: Path, overrides: Sequence[str], fill_model: ModelFiller) -> DictConfig:
    parsed = [each for line in overrides for each in _single_keys(parse_override(line))]
    listed = _listed_defaults(recipe)
    for_hydra = [o for o in parsed if o.is_delete or _chooses_a_file(o, recipe)]
    texts = [(o.key, o.text) for o in parsed if o not in for_hydra]
    if {BASE, "model"} <= listed:  # a new name alone would keep the values of the listed file
        names = [o for o in parsed if o.key == "model" and o not in for_hydra]
        for_hydra += [o for o in names if _has_file(recipes_dir(), o)]

    hydra_init(recipe.stem)
    setup_globals()
    loader = RecipeLoader(create_config_search_path(f"file://{recipe.parent.resolve()}"))
    lines = [_for_hydra(override, listed) for override in for_hydra]
    cfg = loader.load_configuration(recipe.stem, lines, RunMode.RUN, from_shell=False)
    OmegaConf.set_struct(cfg, False)
    del cfg["hydra"]
    if user_dir := dict(texts).get("common.user_dir"):
        cfg.common.user_dir = as_text(user_dir)
    utils.import_user_module(cfg.common)  # a user's own plugin may bring the model or the task
    if OmegaConf.is_missing(cfg, "model"):
        cfg.model = {}

    # `optimizer=adam` is short for `optimizer._name=adam`. Names go first, as they decide the keys.
    texts = [(f"{key}._name" if key in _COMPONENTS else key, text) for key, text in texts]
    for key, text in texts:
        if key.endswith("._name"):
            _set_freely(cfg, key, as_text(text))
        elif key.startswith("model."):
            _set_freely(cfg, key, as_value(text))
    fill_model(cfg, {key: value_for(cfg, key, text) for key, text in texts})
    _complete_components(cfg)
    for key, text in texts:
        if key.startswith("model."):
            _keep_models_text(cfg, key, text)
        else:
            set_known(cfg, key, text)
    return OmegaConf.create(OmegaConf.to_container(cfg, resolve=True, enum_to_str=True))


def _single_keys(override: Override) -> Iterator[Override]:
    """`dataset={max_tokens:9}` is short for `dataset.max_tokens=9`."""
    is_node = "." not in override.key or override.key.startswith("model.")
    entries = entries_of(override.text) if is_node and not override.is_delete else None
    if entries is None:
        yield override
    for name, text in entries or ():
        yield from _single_keys(parse_override(f"{override.key}.{name}={text}"))


def _listed_defaults(recipe: Path) -> set[str]:
    """The files and the groups that the recipe's `defaults` name."""
    content = yaml.safe_load(recipe.read_bytes())
    entries = content.get("defaults") or [] if isinstance(content, dict) else None
    if not isinstance(entries, list):
        raise OptionError(
            f"{recipe} is no recipe. It must be a YAML mapping, with a list as any `defaults`."
        )
    return {str(name) for each in entries for name in (each if isinstance(each, dict) else [each])}


def _chooses_a_file(override: Override, recipe: Path) -> bool:
    """Whether it picks from a config group. A component needs no file: its name is enough."""
    if override.key in _COMPONENTS:
        return _has_file(recipe.parent, override)
    return any(Path(folder, override.key).is_dir() for folder in (recipe.parent, recipes_dir()))


def _has_file(folder: Path | str, override: Override) -> bool:
    return Path(folder, override.key, f"{as_text(override.text)}.yaml").is_file()


def _for_hydra(override: Override, listed: set[str]) -> str:
    """Hydra wants a `+` before a group if, and only if, the recipe's defaults lack it."""
    if override.is_delete or "@" in override.left:
        return override.line
    if override.is_sweep:
        raise several_choices(override)
    group, name = override.key, as_text(override.text)
    plus = "" if group in listed or group.startswith("hydra/") else "+"
    choice = "null" if name is None else "'" + name.replace("'", r"\'") + "'"
    return f"{plus}{group}={choice}"


def _set_freely(cfg: DictConfig, key: str, value: Any) -> None:
    component, _, rest = key.partition(".")
    if component not in _COMPONENTS:
        raise OptionError(f"There is no option {key}.{suggest(component, _COMPONENTS)}")
    node = OmegaConf.to_container(cfg[component]) if cfg[component] else {}
    if component == "model" and node.get("_name") not in models.MODEL_DATACLASS_REGISTRY:
        cfg.model = flatten(node) | {rest.replace(".", "_"): value}
    else:
        cfg[component] = node
        with open_dict(cfg[component]):
            OmegaConf.update(cfg[component], rest, value, merge=True)


def _complete_components(cfg: DictConfig) -> None:
    known = {name: registry["dataclass_registry"] for name, registry in REGISTRIES.items()}
    known |= {"task": TASK_DATACLASS_REGISTRY, "model": models.ARCH_MODEL_REGISTRY}
    for component in ("task", "model", "criterion", "optimizer", "lr_scheduler"):
        name = cfg[component].get("_name") if cfg[component] else None
        if name is None:
            raise OptionError(f"The recipe chooses no {component}. Set {component}._name.")
        if name not in known[component]:
            hint = suggest(name, known[component])
            raise OptionError(f"There is no {component} {name!r} that a recipe can use.{hint}")
    name = cfg.model._name
    if models.ARCH_MODEL_NAME_REGISTRY[name] not in models.MODEL_DATACLASS_REGISTRY:
        complete_node(
            cfg.model, models.ARCH_MODEL_REGISTRY[name], models.ARCH_CONFIG_REGISTRY[name]
        )
    add_defaults(cfg)


def _keep_models_text(cfg: DictConfig, key: str, text: str) -> None:
    """Which of its options take text is known only once the model is."""
    name, option = cfg.model._name, key.removeprefix("model.").replace(".", "_")
    if models.ARCH_MODEL_NAME_REGISTRY[name] in models.MODEL_DATACLASS_REGISTRY:
        if isinstance(value := value_for(cfg, key, text), str) and option != "_name":
            OmegaConf.update(cfg, key, value, merge=False)
    elif option_types(models.ARCH_MODEL_REGISTRY[name]).get(option) is str:
        cfg.model[option] = as_text(text)
