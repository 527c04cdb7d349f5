"""How recipes are composed, by `fsdp-mt` and by `fairseq-hydra-train` alike."""

import os
import re
from typing import Any, Optional

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from _fsdp_mt_hook.folders import is_our_user_dir, recipes_dir

BASE = "shared/base"

# While Hydra composes, a task's node has no dataclass yet to say which of its keys take text.
_TASKS_TEXT = re.compile(r"task\.(data|langs|lang_pairs|\w+_(lang|dict|dictionary|file))")
_BARE_CHOICE = re.compile(r"(?<=[=,])[-+.\w]+(?=,|$)", re.ASCII)


class RecipeLoader(ConfigLoaderImpl):
    """Finds our recipes and groups after all of the user's own, and puts a recipe over its base.

    Hydra 1.0 ignores `_self_`, and lets all that a defaults list names win over the file itself.
    A list that names our base gets the order of later versions: the file comes where `_self_` is.
    """

    def __init__(self, search_path: Any, strict: bool | None = True) -> None:
        search_path.prepend("fsdp-mt", f"file://{recipes_dir()}", SearchPathQuery("schema"))
        super().__init__(search_path, strict)

    def load_configuration(
        self, config_name: str | None, overrides: list[str], *args: Any, **kwargs: Any
    ) -> Any:
        """Our base keeps a sweep where it started. One sent elsewhere gets Hydra's subfolders."""
        cfg = super().load_configuration(config_name, overrides, *args, **kwargs)
        quoted = [_with_text_quoted(line, cfg) for line in overrides]
        if quoted != overrides and _names_the_plugin(cfg):
            cfg = super().load_configuration(config_name, quoted, *args, **kwargs)
        overridden = {line.partition("=")[0] for line in cfg.hydra.overrides.hydra}
        is_moved = overridden & {"hydra.sweep.dir", "hydra.sweep.subdir"} == {"hydra.sweep.dir"}
        if is_moved and OmegaConf.to_container(cfg.hydra.sweep)["subdir"] == ".":
            cfg.hydra.sweep.subdir = "${hydra.job.num}"
        return cfg

    def _merge_defaults_into_config(
        self, cfg: Any, recipe: Any, trace: Any, defaults: list[Any], split_at: int, run_mode: Any
    ) -> Any:
        merge = super()._merge_defaults_into_config
        names = [default.config_name for default in defaults]
        if BASE not in names:
            return merge(cfg, recipe, trace, defaults, split_at, run_mode)
        place = names.index("_self_" if "_self_" in names else BASE) + 1
        cfg = merge(cfg, recipe, trace, defaults[:place], split_at, run_mode)
        # Read again, as `recipe` has been filled up with the schema's defaults.
        written = self.repository.load_config(trace.filename, is_primary_config=True).config
        del written["defaults"]
        return merge(OmegaConf.merge(cfg, written), recipe, trace, defaults[place:], 0, run_mode)


def takes_text(cfg: DictConfig, key: str) -> bool:
    """Whether the dataclass of the key's node says so."""
    node = node_of(cfg, key)
    schema = OmegaConf.get_type(node) if isinstance(node, DictConfig) else None
    field = getattr(schema, "__dataclass_fields__", {}).get(key.rpartition(".")[2])
    return field is not None and field.type in (str, Optional[str])  # noqa: UP045


def node_of(cfg: DictConfig, key: str) -> Any:
    """The node that has this key, or would have it. None if there is none."""
    node = cfg
    for name in key.split(".")[:-1]:
        node = node[name] if isinstance(node, DictConfig) and name in node else None
    return node


def _with_text_quoted(line: str, cfg: DictConfig) -> str:
    """Hydra would make the folder `2026_12_27` a number, and that the folder `20261227`."""

    def keep(match: re.Match[str]) -> str:
        value = OverridesParser.create().parse_overrides([f"key={match[0]}"])[0].value()
        return match[0] if value is None or str(value) == match[0] else f"'{match[0]}'"

    key = line.partition("=")[0].lstrip("+")
    is_bare = not re.search(r"""['"\\\[{(]""", line)
    is_text = _TASKS_TEXT.fullmatch(key) or takes_text(cfg, key)
    return _BARE_CHOICE.sub(keep, line) if is_bare and is_text else line


def _names_the_plugin(cfg: DictConfig) -> bool:
    given = OmegaConf.select(cfg, "common.user_dir", throw_on_missing=False) or ""
    return any(map(is_our_user_dir, given.split(os.pathsep)))
