"""Reads the options that name corpora, from a flag's text or a recipe's values."""

import json
import math
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from fsdp_mt.errors import OptionError, suggest
from fsdp_mt.stream.shares import Stage

STREAM_OPTIONS = ("corpus_weights", "tagged_corpora", "stages", "subword_sampling")

_STAGE_EXAMPLE = '[{"updates": 1000, "corpus_weights": {"main": 1, "bt": 1}}, {"updates": 500}]'


def tagged_corpora_of(given: Any) -> list[str] | None:
    """YAML makes a number of a name like 2024."""
    if isinstance(given, Mapping):
        raise OptionError(f"--tagged-corpora takes names like bt,law, not {given!r}.")
    if given is None:
        return None
    names = given if isinstance(given, list) else str(given).split(",")
    return list(dict.fromkeys(filter(None, (str(name).strip() for name in names)))) or None


def stages_of(args: Namespace) -> list[Stage]:
    """A run without stages has one. A stage without weights takes those of the run."""
    usual = _weights(args.corpus_weights, "--corpus-weights")
    given = args.stages
    if given is None:
        return [Stage(None, usual, "--corpus-weights")]
    try:
        listed = json.loads(given) if isinstance(given, str) else given
    except ValueError as error:
        raise OptionError(f"--stages is not JSON: {error}. Write {_STAGE_EXAMPLE}.") from error
    if not (listed and isinstance(listed, list) and all(isinstance(s, dict) for s in listed)):
        raise OptionError(f"--stages takes a list like {_STAGE_EXAMPLE}, not {given!r}.")
    return [
        _stage(stage, f"Stage {number} of --stages", usual, is_last=number == len(listed))
        for number, stage in enumerate(listed, 1)
    ]


def _stage(
    given: Mapping[str, Any], name: str, usual: Mapping[str, float] | None, is_last: bool
) -> Stage:
    keys = ("updates", "corpus_weights")
    for key in given:
        if key not in keys:
            raise OptionError(
                f"{name} has the key {key!r}.{suggest(str(key), keys)} A stage takes updates and "
                "corpus_weights."
            )
    updates = given.get("updates")
    if not (type(updates) is int and updates > 0) and not (is_last and updates is None):
        raise OptionError(f"{name} needs a number of updates above 0, not {updates!r}.")
    weights = _weights(given.get("corpus_weights"), name)
    if weights is None:
        return Stage(updates, usual, "--corpus-weights")
    return Stage(updates, weights, name)


def _weights(given: Any, option: str) -> dict[str, float] | None:
    if given is None:
        return None
    if isinstance(given, str):
        items = [item.strip().partition("=")[::2] for item in given.split(",")]
    elif isinstance(given, Mapping):
        items = list(given.items())
    else:
        raise OptionError(f"{option} takes weights like main=3,bt=1, not {given!r}.")
    weights: dict[str, float] = {}
    for key, value in items:
        if (name := str(key).strip()) in weights:
            raise OptionError(f"{option} names the corpus {name!r} twice. Keep one.")
        weights[name] = _number(value)
        if not 0 <= weights[name] < math.inf:
            raise OptionError(
                f"{option} gives {name!r} the weight {value!r}. Give each corpus a number of at "
                "least 0, as in main=3,bt=1."
            )
    return weights


def _number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return math.nan


def temperature_of(args: Namespace) -> float:
    by_method = {"concat": 1.0, "uniform": math.inf}
    return float(by_method.get(args.sampling_method, args.sampling_temperature))
