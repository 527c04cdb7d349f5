"""The changes to fairseq and Hydra that can't wait for the user dir.

Each takes the module that was just imported.
"""

import dataclasses
import functools
import importlib
import importlib.util
import pkgutil
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

from _fsdp_mt_hook.folders import user_dir
from _fsdp_mt_hook.options import FsdpOptions


def scan_plugins_by_import(plugins: Any) -> None:
    """Hydra 1.0 loads its plugins with `find_module`, which Python 3.12 removed."""
    loader = SimpleNamespace(load_module=importlib.import_module)
    finder = SimpleNamespace(find_module=lambda name: loader)

    def walk_packages(**where: Any) -> Iterator[tuple[Any, str, bool]]:
        return ((finder, info.name, info.ispkg) for info in pkgutil.walk_packages(**where))

    if _is_hydra_1_0():
        plugins.pkgutil = SimpleNamespace(walk_packages=walk_packages)


def report_real_cause(utils: Any) -> None:
    """Hydra 1.0's traceback printer crashes on Python 3.10+, and hides the job's own error."""
    from hydra.errors import CompactHydraException

    report_briefly = utils.run_and_report

    def run_and_report(job: Callable[[], Any]) -> Any:
        try:
            return job()
        except CompactHydraException as error:
            return report_briefly(functools.partial(_raise, error))

    if _is_hydra_1_0():
        utils.run_and_report = run_and_report


def offer_recipes(module: Any) -> None:
    """Give `fairseq-hydra-train`, and no other Hydra program, our recipes and config groups."""
    if not _is_hydra_1_0():
        return
    stock_create = module.Hydra.create_main_hydra2

    def create(task_name: str, config_search_path: Any, strict: bool | None) -> Any:
        hydra = stock_create(task_name, config_search_path, strict)
        if task_name == "hydra_train":
            from _fsdp_mt_hook.composing import RecipeLoader

            hydra.config_loader = RecipeLoader(
                config_search_path, hydra.config_loader.default_strict
            )
        return hydra

    module.Hydra.create_main_hydra2 = staticmethod(create)


def add_fsdp_node(initialize: Any) -> None:
    """Let Hydra recipes set `fsdp.*`, and name the plugin as `${fsdp_mt:user_dir}`."""
    from hydra.core.config_store import ConfigStore
    from omegaconf import OmegaConf

    stock_init = initialize.hydra_init
    schema = dataclasses.make_dataclass(
        "FairseqConfig",
        [("fsdp", FsdpOptions, dataclasses.field(default_factory=FsdpOptions))],
        bases=(initialize.FairseqConfig,),
    )

    @functools.wraps(stock_init)
    def hydra_init(cfg_name: str = "config") -> None:
        stock_init(cfg_name)
        ConfigStore.instance().store(name=cfg_name, node=schema)

    initialize.hydra_init = hydra_init
    if OmegaConf.get_resolver("fsdp_mt") is None:
        OmegaConf.register_resolver("fsdp_mt", lambda key: {"user_dir": user_dir}[key]())


def _is_hydra_1_0() -> bool:
    hydra: ModuleType = importlib.import_module("hydra")
    return bool(hydra.__version__.startswith("1.0."))


def _raise(error: BaseException) -> None:
    raise error
