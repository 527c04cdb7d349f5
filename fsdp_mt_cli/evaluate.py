"""Score a model in each direction, or compare it with another."""

import argparse
import contextlib
import functools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from fsdp_mt.errors import OptionError
from fsdp_mt.translation.text_translator import TextTranslator
from fsdp_mt_cli import running
from fsdp_mt_cli.arguments import PATH_HELP, add_layout, layout_of

if TYPE_CHECKING:
    from fsdp_mt.corpus.pairs import Pair
    from fsdp_mt.scoring.evaluation import ScoreReport, TranslationModel
    from fsdp_mt.scoring.references import EvalSet

logger = logging.getLogger(__name__)

_NEEDS = {  # each flag has an effect only beside one of the others
    **dict.fromkeys(("split", "zero_shot"), ("data",)),
    **dict.fromkeys(("pairs", "columns", "quotes", "ref", "ref_column"), ("test",)),
    "test": ("pairs",),
    "heat_map_of": ("heat_map",),
    "overwrite": ("save", "table", "heat_map"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help=running.MODEL_HELP)
    parser.add_argument(
        "--against", metavar="MODEL", type=Path, help="compare with it, by a paired bootstrap"
    )
    _add_text(parser.add_argument_group("the test set"))
    _add_figures(parser.add_argument_group("figures"))
    _add_results(parser.add_argument_group("results"))
    running.add_search(parser)
    running.add_running(parser)


def _add_text(group: argparse._ArgumentGroup) -> None:
    either = group.add_mutually_exclusive_group(required=True)
    either.add_argument("--data", metavar="DIR", type=Path, help="from `prepare`")
    either.add_argument("--test", metavar="PATH", help=f"raw text: {PATH_HELP}")
    group.add_argument("--split", help="of --data: test (the default) or valid")
    group.add_argument(
        "--zero-shot",
        action="store_true",
        help="add the other directions that --data has: reversed, or joined by a third language",
    )
    add_layout(group, required=False)
    group.add_argument(
        "--ref",
        metavar="[LANG=]FILE",
        action="append",
        help="a further reference for --test; repeat it for more. LANG may be a direction",
    )
    group.add_argument(
        "--ref-column",
        metavar="[LANG=]COLUMN",
        action="append",
        help="a further reference within --test: a column, or ref:B in WMT's XML; repeatable",
    )


def _add_figures(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--confidence", action="store_true", help="add 95%% intervals, by sacrebleu's bootstrap"
    )
    group.add_argument(
        "--tokenize",
        choices=("none", "13a", "intl", "char", "zh"),
        help="BLEU's tokenizer: none for tokenized text (default: by the language's script)",
    )
    group.add_argument(
        "--spm", metavar="FILE", type=Path, help="add spBLEU, with this sentencepiece model"
    )


def _add_results(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--json", action="store_true", help="print JSON instead of a table")
    group.add_argument(
        "--save", metavar="DIR", type=Path, help="keep the translations, sources and references"
    )
    group.add_argument(
        "--table",
        metavar="FILE",
        type=Path,
        action="append",
        help="write the table to a .md, .tex or .csv file; repeatable",
    )
    group.add_argument(
        "--heat-map", metavar="FILE", type=Path, help="draw the directions in a .png, .pdf or .svg"
    )
    group.add_argument(
        "--heat-map-of",
        choices=("bleu", "chrf", "chrfpp", "spbleu", "length_ratio", "wrong_language"),
        help="the figure to draw (default: chrf)",
    )
    group.add_argument(
        "--overwrite", action="store_true", help="replace the results of earlier runs"
    )


def run(args: argparse.Namespace) -> None:
    from fsdp_mt.scoring.evaluation import Evaluation
    from fsdp_mt.scoring.result_files import SavedTranslations
    from fsdp_mt.scoring.scorer import PieceTokenizer, Scorer

    _check_flags(args)
    search, rank = running.search_of(args), running.torchrun_rank(args)
    if rank is not None and args.against:
        raise OptionError("torchrun's ranks load one model. For --against, use --ranks alone.")
    if rank:
        running.serve_rank_0([args.model], args)
    _check_result_files(args)
    scorer = Scorer(args.tokenize, args.confidence, PieceTokenizer(args.spm) if args.spm else None)
    sets = _sets(args)
    saved = SavedTranslations(args.save, sets, args.overwrite) if args.save else None
    evaluation = Evaluation(sets, scorer, search, args.tag, saved, args.zero_shot)
    paths = [args.model, args.against] if args.against else [args.model]
    report = evaluation.run(*(functools.partial(_load_model, path, args) for path in paths))

    models = list(map(str, paths))
    _warn_of_ties(report)
    try:
        _write_result_files(args, report, list(sets), models)
    finally:  # a full disk must not cost the scores
        print(json.dumps(report, indent=2) if args.json else _text(args, report, models))


@contextlib.contextmanager
def _load_model(path: Path, args: argparse.Namespace) -> "Iterator[TranslationModel]":
    with running.open_backend([path], args) as backend:
        backend.check_search(running.search_of(args), has_terms=False)
        yield TextTranslator(backend, running.batching_of(args))


def _check_flags(args: argparse.Namespace) -> None:
    def is_given(name: str) -> bool:
        return getattr(args, name) not in (None, False)

    for name, needed in _NEEDS.items():
        if is_given(name) and not any(map(is_given, needed)):
            own, *others = (f"--{each.replace('_', '-')}" for each in (name, *needed))
            raise OptionError(f"{own} needs {' or '.join(others)}. Give that, or leave {own} out.")
    if args.heat_map_of == "spbleu" and not args.spm:
        raise OptionError("--heat-map-of spbleu needs a sentencepiece model. Give it with --spm.")


def _check_result_files(args: argparse.Namespace) -> None:
    from fsdp_mt.scoring.heat_map import HEAT_MAP_FORMATS, require_matplotlib
    from fsdp_mt.scoring.result_files import check_result_file
    from fsdp_mt.scoring.score_tables import TABLE_FORMATS

    for path in args.table or ():
        check_result_file("--table", path, TABLE_FORMATS, args.overwrite)
    if args.heat_map:
        require_matplotlib()
        check_result_file("--heat-map", args.heat_map, HEAT_MAP_FORMATS, args.overwrite)


def _sets(args: argparse.Namespace) -> "dict[Pair, EvalSet]":
    from fsdp_mt.scoring.raw_sets import raw_sets
    from fsdp_mt.scoring.references import folder_sets

    if args.data:
        return folder_sets(args.data, args.split or "test", args.zero_shot)
    return raw_sets(args.test, layout_of(args), args.ref or (), args.ref_column or ())


def _warn_of_ties(report: "ScoreReport") -> None:
    """sacrebleu counts the resamples that exceed the difference, and none exceeds a constant 0."""
    ties = [
        name
        for name, row in report.items()
        if any(row.get(f"{key}_p", 1) < 0.05 and row[key] == row["against"][key] for key in row)
    ]
    if ties:
        logger.warning(
            "Both models have the same score in %s. sacrebleu's test gives a low p-value for such "
            "a tie, which doesn't mean that they differ.",
            ", ".join(ties),
        )


def _write_result_files(
    args: argparse.Namespace, report: "ScoreReport", pairs: "list[Pair]", models: list[str]
) -> None:
    from fsdp_mt.scoring.heat_map import write_heat_map
    from fsdp_mt.scoring.score_tables import table_rows, write_table

    _check_result_files(args)  # hours may have passed
    for path in args.table or ():
        write_table(path, table_rows(report, models, by_language=True))
    if args.heat_map:
        rows = {pair: report[str(pair)] for pair in pairs}
        write_heat_map(args.heat_map, rows, args.heat_map_of or "chrf", models)


def score_table(report: "ScoreReport") -> str:
    """The directions of one model, and their mean."""
    from fsdp_mt.scoring.score_tables import plain_table, table_rows

    return plain_table(table_rows(report))


def _text(args: argparse.Namespace, report: "ScoreReport", models: list[str]) -> str:
    from fsdp_mt.scoring.references import evaluation_texts
    from fsdp_mt.scoring.score_tables import plain_table, table_rows

    parts = [plain_table(table_rows(report, models, by_language=True))]
    directions = {name: row for name, row in report.items() if "signature" in row}
    unknown = (name for name, row in directions.items() if row["wrong_language"] is None)
    if targets := dict.fromkeys(name.partition("-")[2] for name in unknown):
        parts.append(f"n/a: the language identifier doesn't know {', '.join(targets)}.")
    parts.append("\n".join(_signatures(directions)))
    texts = evaluation_texts(args.data, args.split or "test") if args.data else {}
    if more := [pair for pair in texts if str(pair) not in report]:
        rest = f" and {len(more) - 1} more" if more[1:] else ""
        parts.append(f"--zero-shot adds {more[0]}{rest}.")
    return "\n\n".join(parts)


def _signatures(directions: "ScoreReport") -> Iterator[str]:
    """Each after the directions that have it. Those of BLEU and chrF come last."""
    for key in ("spbleu_signature", "chrfpp_signature", "signature"):
        names: dict[str, list[str]] = {}
        for name, row in directions.items():
            if key in row:
                names.setdefault(row[key], []).append(name)
        yield from (f"{', '.join(group)} {signature}" for signature, group in names.items())
