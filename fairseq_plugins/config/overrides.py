"""Reads the KEY=VALUE overrides of a command line, in Hydra's grammar or beyond it."""

from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from hydra.errors import HydraException

from fsdp_mt.errors import OptionError


def parse_override(override: str) -> Override:
    parser = OverridesParser.create()
    key, equals, text = override.partition("=")
    try:
        return parser.parse_overrides([override])[0]
    except HydraException:
        if not equals or text.startswith(("[", "{", "'", '"')):
            raise OptionError(f"Can't read the override {override!r}. Write KEY=VALUE.") from None
    # Hydra's grammar has no place for much that paths and patterns hold, unless it is quoted.
    quoted = text.replace("'", r"\'")
    return parser.parse_overrides([f"{key}='{quoted}'"])[0]


def value_of(override: Override) -> Any:
    """A comma would ask Hydra for one run a value. Here it is part of the text: en-de,en-fr."""
    if override.is_sweep_override():
        return override.input_line.partition("=")[2]
    return override.value()


def choices_of(text: str) -> list[str]:
    """An override for each value that a sweep gives this key."""
    override = parse_override(text)
    if not override.is_sweep_override():
        return [text]
    is_countable = override.value_type not in (
        ValueType.INTERVAL_SWEEP,
        ValueType.GLOB_CHOICE_SWEEP,
    )
    if not (is_countable and (values := list(override.sweep_string_iterator()))):
        raise OptionError(f"Can't sweep over {text}. List the values, as in KEY=1,2.")
    return [f"{override.get_key_element()}={value}" for value in values]


def several_choices(override: Override) -> OptionError:
    return OptionError(f"{override.input_line} has several choices. Keep one, or add --multirun.")
