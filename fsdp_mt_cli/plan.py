"""Predict a recipe's memory, and name the fastest settings that fit."""

import argparse
import json
from typing import TYPE_CHECKING, Any

from fsdp_mt.planning.run_description import USUAL_LENGTH
from fsdp_mt_cli import train
from fsdp_mt_cli.arguments import positive

if TYPE_CHECKING:
    from fairseq_plugins.planning.planner import Plan

_PARTS = (
    "parameters",
    "gradients",
    "adam",
    "activations",
    "logits",
    "gathered",
    "kept",
    "allocator",
    "workers",
    "runtime",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    train.add_recipe(parser)
    add = parser.add_argument
    add("--ranks", metavar="N", type=positive, help="default: the recipe's world size")
    add("--device-memory", metavar="GB", type=_bytes, help="plan for GPUs of this size")
    add("--host-memory", metavar="GB", type=_bytes, help="for each rank")
    add("--vocab-size", metavar="N", type=positive, help="default: that of task.data")
    add(
        "--length",
        metavar="N",
        type=positive,
        default=USUAL_LENGTH,
        help="of a sentence, in tokens",
    )
    add("--json", action="store_true", help="print JSON, in bytes")


def _bytes(text: str) -> int:
    if not text.replace(".", "", 1).isdecimal() or float(text) < 1e-9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of gigabytes")
    return round(float(text) * 1e9)


def run(args: argparse.Namespace) -> None:
    recipe = train.find_recipe(args.recipe)
    from fairseq_plugins.launch.recipe_runs import compose_recipe
    from fairseq_plugins.planning.planner import make_plan

    limits = (args.ranks, args.device_memory, args.host_memory)
    plan = make_plan(compose_recipe(recipe, args.overrides), *limits, args.vocab_size, args.length)
    report = _report(plan)
    print(json.dumps(report, indent=2) if args.json else _text(report))


def _report(plan: "Plan") -> dict[str, Any]:
    def memory(run: Any) -> dict[str, Any]:
        parts = plan.memory(run)._asdict()
        return {place: sizes | {"total": sum(sizes.values())} for place, sizes in parts.items()}

    best = plan.fastest()
    return {
        "parameters": plan.model.parameters,
        "ranks": plan.run.ranks,
        "on_gpu": plan.run.on_gpu,
        "basis": (
            "GPU figures are predictions that have not been checked against a GPU."
            if plan.run.on_gpu
            else "These are predictions, from a model that was checked on CPU ranks."
        ),
        "limits": {"device": plan.device_limit, "host": plan.host_limit},
        **memory(plan.run),
        "full_checkpoint": plan.saving(plan.run),
        "fits": plan.can_save(plan.run),
        "fastest": best and {"overrides": plan.overrides(best), **memory(best)},
    }


def _memory_table(report: dict[str, Any], places: list[str]) -> str:
    from tabulate import tabulate

    sizes = {part: [report[place].get(part) for place in places] for part in (*_PARTS, "total")}
    sizes["available"] = [report["limits"][place] for place in places]
    rows = [[title, *map(_gigabytes, row)] for title, row in sizes.items()]
    titles, alignment = ["GB a rank", *places], ["left", *["right"] * len(places)]
    return tabulate(rows, titles, "plain", colalign=alignment, disable_numparse=True)


def _gigabytes(size: int | None) -> str:
    return f"{size / 1e9:.2f}" if size else "-"


def _text(report: dict[str, Any]) -> str:
    places = ["device", "host"] if report["on_gpu"] else ["host"]

    kind = "GPUs" if report["on_gpu"] else "CPU ranks"
    lines = [
        f"{report['parameters']:,} parameters; {kind}: {report['ranks']}. {report['basis']}\n",
        f"{_memory_table(report, places)}\n",
    ]
    if size := report["full_checkpoint"]:
        lines.append(f"Saving a full checkpoint takes {size / 1e9:.2f} GB more on rank 0's host.")
    lines.append("These settings fit." if report["fits"] else "These settings don't fit.")
    if not (best := report["fastest"]):
        lines.append("No others fit either. Add memory, or ranks on more devices.")
    elif best["overrides"]:
        sizes = " and ".join(f"{best[p]['total'] / 1e9:.2f} GB on the {p}" for p in places)
        lines.append(f"The fastest that fit take {sizes}:\n\n    {' '.join(best['overrides'])}")
    else:
        lines.append("They are also the fastest that do.")
    return "\n".join(lines)
