"""Freezes parameters by name, in a model that may be sharded already."""

import re

from torch import nn

from fsdp_mt.errors import OptionError
from fsdp_mt.sharding.fully_sharded import FullyShardedDataParallel
from fsdp_mt.sharding.shard_layout import Layout, clean_name


def freeze(model: nn.Module, pattern: str) -> list[str]:
    """Stop training the parameters in any of whose names `pattern` is found, and return the names.

    Every rank must call it, before the optimizer is built.
    """
    known = list(Layout(model).entries)
    names = [name for name in known if re.search(pattern, name)]
    if not names:
        raise OptionError(
            f"--freeze {pattern!r} matches no parameter. Their names look like {known[0]} and "
            f"{known[-1]}."
        )
    # A wrapper shares its name with the module inside it, which comes later and so wins.
    paths = model.named_modules(remove_duplicate=False)
    modules = {clean_name(path): module for path, module in paths}
    places = {(modules[path], leaf) for path, _, leaf in (name.rpartition(".") for name in names)}

    for unit in [
        module for module in model.modules() if isinstance(module, FullyShardedDataParallel)
    ]:
        own = {place for shard in unit._shards for piece in shard.pieces for place in piece.places}
        if own & places:
            unit._freeze(places)
    for module, leaf in places:
        getattr(module, leaf).requires_grad_(False)
    if not Layout(model).trained():
        raise OptionError(f"--freeze {pattern!r} matches every parameter, so nothing would train.")
    return names
