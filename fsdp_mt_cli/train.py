"""Train a Hydra recipe."""

import argparse
from pathlib import Path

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
    for path in (Path(name), _folder() / f"{name}.yaml"):
        if path.suffix == ".yaml" and path.is_file():
            return path
    raise OptionError(f"There is no recipe {name!r}. Choose {_names()}, or name a .yaml file.")


def _folder() -> Path:
    """A wheel has the recipes inside this package, and a checkout beside it."""
    package = Path(__file__).parent
    return package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"


def _names() -> str:
    return ", ".join(sorted(path.stem for path in _folder().glob("*.yaml")))
