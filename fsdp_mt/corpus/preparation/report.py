"""What `prepare` kept and dropped, as JSON and as text."""

import collections
import json
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import simple_separated_format, tabulate

from fsdp_mt.corpus.folder import REPORT
from fsdp_mt.corpus.preparation.prepare_options import REASONS, Fate, FilterOptions
from fsdp_mt.corpus.preparation.splits import Split

Report = dict[str, Any]

_EXAMPLES = 5
_COMMONEST = 20
_PHRASES = {
    Fate.EMPTY: "with an empty side dropped",
    Fate.TOO_LONG: "with a side that is too long dropped",
    Fate.LENGTH_RATIO: "with sides of very different lengths dropped",
    Fate.DUPLICATE: "that repeat an earlier pair dropped",
    Fate.IN_VALID_OR_TEST: "with a sentence that is also in valid or test dropped",
}


def describe_filters(filters: FilterOptions) -> Report:
    off = [reason.key for reason in REASONS if reason in filters.keep]
    return {"max_length": filters.max_length, "max_ratio": filters.max_ratio, "off": off}


def describe_split(split: Split, tokens: Mapping[str, int]) -> Report:
    kept = split.count(split.takes)
    entry = {"files": list(map(str, split.files)), "kept": kept, "tokens": dict(tokens)}
    if split.name != "train":
        return entry | {"read": kept, "from_train": split.takes == Fate.HELD_OUT}
    rows = {reason.key: np.flatnonzero(split.fates == reason) + 1 for reason in REASONS}
    return entry | {
        "read": len(split.fates),
        "held_out": split.count(Fate.HELD_OUT),
        "dropped": {key: len(numbers) for key, numbers in rows.items()},
        "first_dropped": {key: numbers[:_EXAMPLES].tolist() for key, numbers in rows.items()},
    }


def describe_unknown(characters: collections.Counter[str]) -> Report:
    return {
        "count": characters.total(),
        "distinct": len(characters),
        "commonest": dict(characters.most_common(_COMMONEST)),
    }


def describe_lost(characters: collections.Counter[str]) -> Report:
    """By code point, as most of them are invisible."""
    return {f"U+{ord(character):04X}": count for character, count in characters.most_common()}


def write_report(folder: Path, report: Report) -> None:
    (folder / REPORT).write_text(json.dumps(report, indent=2) + "\n")


def as_text(report: Report) -> str:
    splits = _table(_split_rows(report), ("left", "left", "right", "left"))
    warnings = (f"WARNING: {warning}" for warning in report["warnings"])
    characters = [*_added_lines(report), *_unknown_lines(report), *_lost_lines(report)]
    return "\n".join([splits, *characters, *warnings])


def _table(rows: Iterable[Sequence[str]], alignment: Sequence[str]) -> str:
    spaced = simple_separated_format(" ")  # so that a count and its words read as one phrase
    return tabulate(rows, tablefmt=spaced, colalign=alignment, disable_numparse=True)


def _split_rows(report: Report) -> Iterator[tuple[str, str, str, str]]:
    for name, directions in report["splits"].items():
        for pair, entry in directions.items():
            note = " (held out from train)" if entry.get("from_train") else ""
            if entry["read"] != entry["kept"]:
                note = f" kept of {entry['read']:,}"
            yield name, pair, f"{entry['kept']:,}", f"pairs{note}"
            if entry.get("held_out"):
                yield "", "", f"{entry['held_out']:,}", "held out"
            for reason, phrase in _PHRASES.items():
                if count := entry.get("dropped", {}).get(reason.key):
                    first = entry["first_dropped"][reason.key][0]
                    yield "", "", f"{count:,}", f"{phrase} (first: pair {first:,})"


def _added_lines(report: Report) -> Iterator[str]:
    if languages := report.get("added", {}).get("languages"):
        pieces = report["added"]["pieces"]
        shown = f": {_shown(pieces)}" if pieces else "."
        yield f"New to the model: {', '.join(languages)}, with {len(pieces):,} new pieces{shown}"
    if changes := report.get("resegmented"):
        for code, counts in changes["languages"].items():
            yield (
                f"{counts['changed']:,} of {counts['sentences']:,} validation and test sentences "
                f"in {code} are now split differently."
            )
        if count := changes["pieces_of_known_characters"]:
            yield (
                f"{count:,} new pieces have only characters that the model knew, so text in any of "
                "its languages may now be split differently."
            )


def _shown(texts: Iterable[str]) -> str:
    return " ".join(t if t.isprintable() else f"U+{ord(t[-1]):04X}" for t in list(texts)[:10])


def _unknown_lines(report: Report) -> Iterator[str]:
    rows = [
        (code, f"{each['count']:,}", f"({each['distinct']:,} distinct):", _shown(each["commonest"]))
        for code, each in report["unknown_characters"].items()
        if each["count"]
    ]
    if rows:
        fate = "are spelt in bytes" if report["byte_fallback"] else "become <unk>, and are lost"
        yield f"Unknown characters, which {fate}:"
        yield textwrap.indent(_table(rows, ("left", "right", "right", "left")), "    ")


def _lost_lines(report: Report) -> Iterator[str]:
    rows = [
        (code, f"{count:,}", point, unicodedata.name(chr(int(point[2:], 16)), ""))
        for code, counts in report["lost_characters"].items()
        for point, count in counts.items()
    ]
    if rows:
        yield "Lost characters, which the subword model removes or turns into spaces:"
        yield textwrap.indent(_table(rows, ("left", "right", "left", "left")), "    ")
