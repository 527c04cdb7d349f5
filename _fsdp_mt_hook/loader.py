"""Which modules are mended on import, and the loader that does it."""

from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from _fsdp_mt_hook import compat, plain_commands, stand_ins, user_dirs

_DURING_IMPORT: dict[str, stand_ins.StandIn] = {
    "fairscale.experimental.nn.sync_batchnorm": stand_ins.optional_torchscript,
    "fairseq.dataclass.configs": stand_ins.hashable_dataclasses,
    "fairseq.models.model_utils": stand_ins.optional_torchscript,
    "fairseq.models.transformer.transformer_config": stand_ins.hashable_dataclasses,
    "hydra.conf": stand_ins.hashable_dataclasses,
}

_AFTER_IMPORT: dict[str, Callable[[ModuleType], None]] = {
    "fairseq.data.indexed_dataset": plain_commands.index_large_files,
    "fairseq.dataclass.initialize": compat.add_fsdp_node,
    "fairseq.dataclass.utils": user_dirs.convert_with_our_flags,
    "fairseq.distributed.utils": user_dirs.load_before_launch,
    "fairseq.options": user_dirs.load_before_parsing,
    "fairseq.utils": user_dirs.import_several,
    "fairseq_cli.score": plain_commands.score_in_every_mode,
    "hydra._internal.hydra": compat.offer_recipes,
    "hydra._internal.utils": compat.report_real_cause,
    "hydra.core.plugins": compat.scan_plugins_by_import,
}


def find_mended(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """The spec of a module that needs mending, or None to leave it to Python."""
    if name not in _DURING_IMPORT and name not in _AFTER_IMPORT:
        return None
    spec = PathFinder.find_spec(name, path)
    if spec is None or spec.origin is None:
        return None
    spec.loader = _MendingLoader(name, spec.origin)
    return spec


class _MendingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.name in _DURING_IMPORT:
            code = self.get_code(self.name)
            assert code is not None
            stand_ins.execute(code, module, _DURING_IMPORT[self.name])
        else:
            super().exec_module(module)
            _AFTER_IMPORT[self.name](module)
