"""Composes a Hydra recipe with its overrides, and trains it."""

import itertools
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from fairseq import models
from fairseq.dataclass.initialize import add_defaults, hydra_init
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ValueType
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from _fsdp_mt_hook.compat import recipes_dir
from _fsdp_mt_hook.composing import BASE, RecipeLoader
from fairseq_plugins.config.checks import check_run
from fairseq_plugins.config.flat_options import complete_node, flatten
from fairseq_plugins.finetuning.configuring import take_architecture
from fairseq_plugins.launch import sweeps
from fairseq_plugins.launch.ranks import launch_training
from fsdp_mt.errors import OptionError, suggest

# The nodes whose keys depend on the `_name` in them.
_COMPONENTS = ("task", "model", "criterion", "optimizer", "lr_scheduler", "bpe", "tokenizer")
_GROUPS = ["memory", "precision"]


def compose_recipe(recipe: Path, overrides: Sequence[str]) -> DictConfig:
    """The full config. Unlike in Hydra, any valid key can be set without `+`, and no other."""
    try:
        return _compose(recipe, overrides)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise OptionError(f"Can't compose {recipe.name}: {_reason(error)}") from error
    except OptionError as error:
        for override in map(_parse, overrides):
            if override.is_sweep_override() and repr(_value(override)) in str(error):
                raise _several_choices(override) from error
        raise


def _several_choices(override: Any) -> OptionError:
    return OptionError(f"{override.input_line} has several choices. Keep one, or add --multirun.")


def _compose(recipe: Path, overrides: Sequence[str]) -> DictConfig:
    parsed, listed = [_parse(override) for override in overrides], _listed_defaults(recipe)
    for_hydra = [o for o in parsed if o.is_delete() or _chooses_a_file(o, recipe)]
    values = [(o.key_or_group, _value(o)) for o in parsed if o not in for_hydra]
    if {BASE, "model"} <= listed:  # a new name alone would keep the values of the listed file
        names = [o for o in parsed if o.key_or_group == "model" and o not in for_hydra]
        for_hydra += [o for o in names if _has_file(recipes_dir(), o)]

    hydra_init(recipe.stem)
    setup_globals()
    loader = RecipeLoader(create_config_search_path(f"file://{recipe.parent.resolve()}"))
    lines = [_for_hydra(override, listed) for override in for_hydra]
    cfg = loader.load_configuration(recipe.stem, lines, RunMode.RUN, from_shell=False)
    OmegaConf.set_struct(cfg, False)
    del cfg["hydra"]
    if OmegaConf.is_missing(cfg, "model"):
        cfg.model = {}

    # `optimizer=adam` is short for `optimizer._name=adam`. Names go first, as they decide the keys.
    values = [(f"{key}._name" if key in _COMPONENTS else key, value) for key, value in values]
    for key, value in values:
        if key.endswith("._name") or key.startswith("model."):
            _set_freely(cfg, key, value)
    take_architecture(cfg, dict(values))
    _complete_components(cfg)
    for key, value in values:
        if not key.startswith("model."):
            _set_known(cfg, key, value)
    return OmegaConf.create(OmegaConf.to_container(cfg, resolve=True, enum_to_str=True))


def _parse(override: str) -> Any:
    parser = OverridesParser.create()
    key, equals, text = override.partition("=")
    try:
        return parser.parse_overrides([override])[0]
    except HydraException:
        if not equals or text.startswith(("[", "{", "'", '"')):
            raise OptionError(f"Can't read the override {override!r}. Write KEY=VALUE.") from None
    # Hydra's grammar has no place for much that paths and patterns hold, unless it is quoted.
    quoted = text.replace("'", r"\'")
    return parser.parse_overrides([f"{key}='{quoted}'"])[0]


def _listed_defaults(recipe: Path) -> set[str]:
    """The files and the groups that the recipe's `defaults` name."""
    content = yaml.safe_load(recipe.read_bytes())
    entries = content.get("defaults") or [] if isinstance(content, dict) else None
    if not isinstance(entries, list):
        raise OptionError(
            f"{recipe} is no recipe. It must be a YAML mapping, with a list as any `defaults`."
        )
    return {str(name) for each in entries for name in (each if isinstance(each, dict) else [each])}


def _chooses_a_file(override: Any, recipe: Path) -> bool:
    """Whether it picks from a config group. A component needs no file: its name is enough."""
    group = override.key_or_group
    if group in _COMPONENTS:
        return _has_file(recipe.parent, override)
    return any(Path(folder, group).is_dir() for folder in (recipe.parent, recipes_dir()))


def _has_file(folder: Path | str, override: Any) -> bool:
    return Path(folder, override.key_or_group, f"{_value(override)}.yaml").is_file()


def _for_hydra(override: Any, listed: set[str]) -> str:
    """Hydra wants a `+` before a group if, and only if, the recipe's defaults lack it."""
    if override.is_delete() or "@" in override.get_key_element():
        return override.input_line
    group = override.key_or_group
    if override.is_sweep_override():
        raise _several_choices(override)
    plus = "" if group in listed or group.startswith("hydra/") else "+"
    return plus + override.input_line.lstrip("+")


def _value(override: Any) -> Any:
    """A comma would ask Hydra for one run a value. Here it is part of the text: en-de,en-fr."""
    if override.is_sweep_override():
        return override.input_line.partition("=")[2]
    return override.value()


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
    from fairseq.registry import REGISTRIES
    from fairseq.tasks import TASK_DATACLASS_REGISTRY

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


def _set_known(cfg: DictConfig, key: str, value: Any) -> None:
    known = list(_keys(OmegaConf.to_container(cfg)))
    if key not in known:
        same_leaf = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
        hint = f" Did you mean {same_leaf[0]}?" if same_leaf else suggest(key, known + _GROUPS)
        raise OptionError(f"There is no option {key}.{hint}")
    if OmegaConf.is_list(OmegaConf.select(cfg, key, throw_on_missing=False)) and isinstance(
        value, int | float
    ):
        value = [value]  # optimization.lr=0.001
    elif isinstance(value, list) and key.startswith("distributed_training.pipeline_"):
        value = str(value)  # fairseq keeps these lists as text
    try:
        with open_dict(cfg):  # for the keys of a value that is a mapping
            OmegaConf.update(cfg, key, value, merge=False)
    except OmegaConfBaseException as error:
        raise OptionError(f"{key} can't be {value!r}: {_reason(error)}") from error


def _keys(node: dict[str, Any], prefix: str = "") -> Any:
    for key, value in node.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}.")


def _reason(error: BaseException) -> str:
    """The innermost cause, without OmegaConf's lines of details."""
    text = str(error.__cause__ or error)
    return " ".join(text.split("\n\tfull_key")[0].split())


def train(cfg: DictConfig) -> None:
    """What `fairseq-hydra-train` does with a config, but with a shorter log."""
    OmegaConf.set_struct(cfg, True)
    launch_training(cfg, _train_on_rank)


def compose_sweep(recipe: Path, overrides: Sequence[str]) -> list[DictConfig]:
    """A config for each combination of the overrides' choices, with outputs of its own."""
    runs = []
    for chosen in itertools.product(*map(_choices, overrides)):
        runs.append(compose_recipe(recipe, chosen))
        sweeps.refuse_launchers(runs[-1])
        sweeps.set_apart(runs[-1], sweeps.run_name(recipe.stem, chosen, overrides))
    return runs


def _choices(text: str) -> list[str]:
    override = _parse(text)
    if not override.is_sweep_override():
        return [text]
    is_countable = override.value_type not in (
        ValueType.INTERVAL_SWEEP,
        ValueType.GLOB_CHOICE_SWEEP,
    )
    if not (is_countable and (values := list(override.sweep_string_iterator()))):
        raise OptionError(f"Can't sweep over {text}. List the values, as in KEY=1,2.")
    return [f"{override.get_key_element()}={value}" for value in values]


def train_sweep(runs: Sequence[DictConfig]) -> None:
    """One after the other. All are checked first, so that none is refused hours later."""
    for cfg in runs:
        check_run(cfg)
    for number, cfg in enumerate(runs, 1):
        title = f"Run {number} of {len(runs)}: {cfg.checkpoint.save_dir}"
        if sweeps.has_ended(cfg):
            print(f"{title} has ended already", flush=True)
            continue
        print(title, flush=True)
        with sweeps.one_of_several():
            train(cfg)


def _train_on_rank(cfg: DictConfig) -> None:
    from fairseq_cli import train as fairseq_train

    logging.basicConfig(
        format="%(asctime)s | %(levelname)s | %(name)s | %(message)s",
        datefmt="%Y-%m-%d %H:%M:%S",
        level=logging.WARNING if cfg.distributed_training.distributed_rank else logging.INFO,
        stream=sys.stdout,
        force=True,
    )
    # fairseq logs the whole config and model as objects, and every step of making batches.
    fairseq_train.logger.addFilter(
        lambda record: isinstance(record.msg, str) and not record.msg.startswith("num. ")
    )
    for name in ("fairseq.data", "fairseq.tasks", "fairseq.trainer", "fairseq.utils"):
        logging.getLogger(name).setLevel(logging.WARNING)
    fairseq_train.main(cfg)
