"""How recipes are composed, by `fsdp-mt` and by `fairseq-hydra-train` alike."""

from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_search_path import SearchPathQuery
from omegaconf import OmegaConf

from _fsdp_mt_hook.folders import recipes_dir

BASE = "shared/base"


class RecipeLoader(ConfigLoaderImpl):
    """Finds our recipes and groups after all of the user's own, and puts a recipe over its base.

    Hydra 1.0 ignores `_self_`, and lets all that a defaults list names win over the file itself.
    A list that names our base gets the order of later versions: the file comes where `_self_` is.
    """

    def __init__(self, search_path: Any, strict: bool | None = True) -> None:
        search_path.prepend("fsdp-mt", f"file://{recipes_dir()}", SearchPathQuery("schema"))
        super().__init__(search_path, strict)

    def load_configuration(self, *args: Any, **kwargs: Any) -> Any:
        """Our base keeps a sweep where it started. One sent elsewhere gets Hydra's subfolders."""
        cfg = super().load_configuration(*args, **kwargs)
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
