"""Train a Hydra recipe."""

import argparse
from pathlib import Path

from _fsdp_mt_hook.mends import recipes_dir
from fsdp_mt.errors import OptionError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help=f"{_names()}, or a YAML file")
    parser.add_argument(
        "overrides",
        metavar="OVERRIDE",
        nargs="*",
        help="like task.data=DIR or optimization.max_update=100",
    )


def run(args: argparse.Namespace) -> None:
    recipe = find_recipe(args.recipe)
    from fairseq_plugins.recipes import compose_recipe, train

    train(compose_recipe(recipe, args.overrides))


def find_recipe(name: str) -> Path:
    for path in (Path(name), Path(recipes_dir(), f"{name}.yaml")):
        if path.suffix == ".yaml" and path.is_file():
            return path
    raise OptionError(f"There is no recipe {name!r}. Choose {_names()}, or name a .yaml file.")


def _names() -> str:
    return ", ".join(sorted(path.stem for path in Path(recipes_dir()).glob("*.yaml")))
