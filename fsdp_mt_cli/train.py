"""Train a Hydra recipe."""

import argparse
from pathlib import Path

from _fsdp_mt_hook.folders import recipes_dir
from fsdp_mt.errors import OptionError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument(
        "-m",
        "--multirun",
        action="store_true",
        help="train once for each choice in overrides like optimization.lr=0.001,0.002",
    )
    parser.add_argument(
        "--show-config",
        action="store_true",
        help="train nothing, and print the resolved recipe with every key that can be set",
    )


def add_recipe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help=f"{_names()}, or a YAML file")
    parser.add_argument(
        "overrides",
        metavar="OVERRIDE",
        nargs="*",
        help="like task.data=DIR, memory=shard, precision=bf16 or optimization.max_update=100",
    )


def run(args: argparse.Namespace) -> None:
    recipe = find_recipe(args.recipe)
    from fairseq_plugins.launch.recipe_runs import compose_recipe, compose_sweep, train, train_sweep
    from fairseq_plugins.reporting.recipe_text import recipe_text

    if args.multirun:
        runs = compose_sweep(recipe, args.overrides)
    else:
        runs = [compose_recipe(recipe, args.overrides)]
    if args.show_config:
        print("---\n".join(map(recipe_text, runs)), end="")
    elif args.multirun:
        train_sweep(runs)
    else:
        train(runs[0])


def find_recipe(name: str) -> Path:
    for path in (Path(name), Path(recipes_dir(), f"{name}.yaml")):
        if path.suffix == ".yaml" and path.is_file():
            return path
    raise OptionError(f"There is no recipe {name!r}. Choose {_names()}, or name a .yaml file.")


def _names() -> str:
    return ", ".join(sorted(path.stem for path in Path(recipes_dir()).glob("*.yaml")))
