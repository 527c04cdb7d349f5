"""Other libraries' private names are used in our adapters alone, where an upgrade checks them."""

import ast
import functools
import importlib.util
import re
from pathlib import Path

import pytest
from torch import nn

ROOT = Path(__file__).parents[2]
PACKAGES = ("fsdp_mt", "fairseq_plugins", "fsdp_mt_cli")
OURS = (*PACKAGES, "_fsdp_mt_hook")

ADAPTERS = ("fsdp_mt/torch_compat.py", "fairseq_plugins/adapters/", "fairseq_plugins/patches/")
FAIRSCALE_ADAPTERS = ("fsdp_mt/sharding/", "fsdp_mt/pipeline/")
FAIRSCALE_PARTS = ("nn/data_parallel/fully_sharded_*.py", "nn/misc/flatten_*.py", "nn/pipe/*.py")

# NamedTuple's interface, and the key by which fairseq's config names a component.
PUBLIC = {"_asdict", "_fields", "_make", "_replace", "_name"}
# Their libraries have no other name for these.
PUBLIC_IN_MODULES = {"os._exit", "argparse._ArgumentGroup", "etree._Element"}
# On another object than `self`, these are torch's, even if one of our classes has the name too.
TORCHS = {*vars(nn.Module()), "_base", "_version"}
TAKE_NAMES = {"getattr", "hasattr", "setattr", "delattr", "attrgetter", "methodcaller"}


def is_private(name):
    return bool(re.fullmatch(r"_+[^_].*", name)) and not re.fullmatch(r"__.+__", name)


def is_foreign(module):
    return module.split(".")[0] not in OURS


def definitions(tree, on_any_object=False):
    """The names of functions, classes, their variables, and the attributes that `self` is given."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=owner, attr=name, ctx=ast.Store()):
                if on_any_object or ast.unparse(owner) in ("self", "cls"):
                    yield name


def defined_in(paths, on_any_object=False):
    trees = (ast.parse(path.read_text()) for path in paths)
    return {name for tree in trees for name in definitions(tree, on_any_object)}


@functools.cache
def our_names():
    return defined_in(path for package in OURS for path in (ROOT / package).rglob("*.py"))


@functools.cache
def fairscales_names():
    """It also keeps its own attributes on torch's parameters."""
    folder = Path(importlib.util.find_spec("fairscale").origin).parent
    paths = (path for pattern in FAIRSCALE_PARTS for path in folder.glob(pattern))
    return defined_in(paths, on_any_object=True)


def foreign_imports(tree):
    """For each: its line, its dotted name, and the name that it gets in the file."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                if is_foreign(prefix + alias.name):
                    yield node.lineno, prefix + alias.name, alias.asname or alias.name.split(".")[0]


def private_uses(code, known):
    """The line and the name of each. What a foreign module holds is foreign, even if `known`."""
    tree = ast.parse(code)
    imports = list(foreign_imports(tree))
    foreign = {local for _, _, local in imports}
    uses = [(line, part) for line, dotted, _ in imports for part in dotted.split(".")]
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name) if is_private(name):
                text = ast.unparse(node)
                is_in_module = re.fullmatch(r"[\w.]+", text) and text.split(".")[0] in foreign
                is_torchs = name in TORCHS and text != f"self.{name}"
                if text in PUBLIC_IN_MODULES:
                    continue
                if is_in_module or is_torchs or name not in known:
                    uses.append((node.lineno, name))
            case ast.Call(func=ast.Name(id=function) | ast.Attribute(attr=function), args=args):
                names = [arg.value for arg in args[:2] if isinstance(arg, ast.Constant)]
                if function in TAKE_NAMES:
                    uses += [
                        (node.lineno, str(name)) for name in names if name not in known - TORCHS
                    ]
    return sorted((line, name) for line, name in uses if is_private(name) and name not in PUBLIC)


def violations(path, code):
    if path.startswith(ADAPTERS):
        return []
    known = our_names() | (fairscales_names() if path.startswith(FAIRSCALE_ADAPTERS) else set())
    return [f"{path}:{line}: {name}" for line, name in private_uses(code, known)]


@pytest.mark.parametrize("package", PACKAGES)
def test_private_names_of_other_libraries_stay_in_the_adapters(package):
    paths = sorted((ROOT / package).rglob("*.py"))
    assert paths
    found = [
        violation
        for path in paths
        for violation in violations(path.relative_to(ROOT).as_posix(), path.read_text())
    ]
    assert not found, "Move these into an adapter:\n" + "\n".join(found)


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("tensor._version", "_version"),
        ("tensor._base", "_base"),
        ("module._modules", "_modules"),
        ("module._parameters['weight']", "_parameters"),
        ("module._buffers = {}", "_buffers"),
        ("import torch; torch._C.Graph", "_C"),
        ("import torch._dynamo", "_dynamo"),
        ("from torch.utils._pytree import tree_map", "_pytree"),
        ("from torch.nn.modules.module import _addindent", "_addindent"),
        ("import torch.distributed as dist; dist._all_gather", "_all_gather"),  # we have one too
        ("getattr(storage, '_checkpoint_offset', None)", "_checkpoint_offset"),
        ("hasattr(module, '_forward_hooks')", "_forward_hooks"),
        ("operator.attrgetter('_version')", "_version"),
    ],
)
def test_a_planted_name_of_torch_is_found_outside_its_adapter(code, name):
    for path in ("fsdp_mt/nn/planted.py", "fsdp_mt/sharding/planted.py"):
        assert violations(path, code) == [f"{path}:1: {name}"]
    assert violations("fsdp_mt/torch_compat.py", code) == []


def test_a_planted_name_of_fairscale_is_found_outside_its_adapters():
    code = "master._orig_size"
    assert violations("fsdp_mt/nn/planted.py", code) == ["fsdp_mt/nn/planted.py:1: _orig_size"]
    assert violations("fsdp_mt/sharding/planted.py", code) == []


def test_our_own_names_and_public_ones_pass():
    code = "import os, _fsdp_mt_hook; unit._shards; pair._asdict(); cfg._name; os._exit; x.__dict__"
    assert violations("fsdp_mt/nn/planted.py", code) == []
