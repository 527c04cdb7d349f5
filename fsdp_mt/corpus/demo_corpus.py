"""The demo's corpus: templated phrases that Babel renders from Unicode's CLDR in each language."""

import datetime
import random
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

from babel import Locale, dates, lists, numbers, units

SOURCE = "en"
TARGETS = ("de", "fr", "es", "ru", "ja")

_UNITS = (
    "area-hectare area-square-meter area-square-kilometer digital-byte digital-gigabyte "
    "digital-megabyte duration-day duration-hour duration-minute duration-month duration-second "
    "duration-week duration-year electric-volt energy-joule energy-kilocalorie frequency-hertz "
    "length-centimeter length-foot length-inch length-kilometer length-meter length-mile "
    "length-millimeter mass-gram mass-kilogram mass-milligram mass-ounce mass-pound power-kilowatt "
    "power-watt speed-kilometer-per-hour speed-meter-per-second temperature-celsius volume-liter "
    "volume-milliliter volume-teaspoon"
)
_CURRENCIES = "AUD BRL CAD CHF CNY CZK DKK EUR GBP INR JPY MXN NOK PLN RUB SEK TRY USD"
_COUNTRIES = (
    "AR AT AU BE BG BR CA CH CL CN CO CU CZ DE DK EE EG ES ET FI FR GB GR HR HU ID IE IL IN IS IT "
    "JP KE KR LT LV MA MX NG NL NO NZ PE PH PL PT RO RS RU SA SE SK TH TR UA US VN ZA"
)
_SECONDS_IN = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 604_800}

_Phrase = Callable[[str], str]  # renders one meaning in a language


def _count(rng: random.Random) -> int:
    """A number of one to four digits, each length as likely as the others."""
    return rng.randrange(1, 10 ** rng.randint(1, 4))


def _date(rng: random.Random) -> _Phrase:
    day = datetime.date(1900, 1, 1) + datetime.timedelta(days=rng.randrange(200 * 365))
    style = rng.choice(["long", "full"])
    return lambda language: dates.format_date(day, style, language)


def _measure(rng: random.Random) -> _Phrase:
    value, unit = _count(rng), rng.choice(_UNITS.split())
    return lambda language: units.format_unit(value, unit, "long", locale=language)


def _relative_time(rng: random.Random) -> _Phrase:
    unit: Any = rng.choice(list(_SECONDS_IN))
    seconds = rng.choice([-1, 1]) * rng.randrange(1, 10 ** rng.randint(1, 3)) * _SECONDS_IN[unit]
    return lambda language: dates.format_timedelta(
        seconds,
        unit,
        threshold=10**9,
        add_direction=True,
        locale=language,
    )


def _money(rng: random.Random) -> _Phrase:
    amount = _count(rng) + Decimal(rng.randrange(100)) / 100
    currency = rng.choice(_CURRENCIES.split())
    return lambda language: numbers.format_currency(
        amount, currency, locale=language, format_type="name"
    )


def _countries(rng: random.Random) -> _Phrase:
    codes = rng.sample(_COUNTRIES.split(), rng.randint(2, 3))
    return lambda language: lists.format_list(
        [Locale.parse(language).territories[code] for code in codes], locale=language
    )


def _is_translated(english: str, translations: list[str]) -> bool:
    """Where CLDR lacks a name, Babel gives the English one or a code, in Latin letters."""
    other_scripts = translations[TARGETS.index("ru")] + translations[TARGETS.index("ja")]
    return english not in translations and not re.search("[A-Za-z]", other_scripts)


def write_corpus(folder: Path, sizes: dict[str, int], seed: int = 1) -> None:
    """Write SPLIT.LANG files with so many phrases each. No English phrase occurs twice."""
    rng = random.Random(seed)
    kinds = [_date, _measure, _relative_time, _money, _countries]
    rows: dict[str, list[str]] = {}
    while len(rows) < sum(sizes.values()):
        phrase = rng.choice(kinds)(rng)
        english, translations = phrase(SOURCE), [phrase(language) for language in TARGETS]
        if _is_translated(english, translations):
            rows[english] = [english, *translations]

    remaining = list(rows.values())
    rng.shuffle(remaining)  # or the short phrases, which run out first, would all be in one split
    folder.mkdir(parents=True, exist_ok=True)
    for split, size in sizes.items():
        taken, remaining = remaining[:size], remaining[size:]
        for column, language in enumerate((SOURCE, *TARGETS)):
            text = "".join(f"{row[column]}\n" for row in taken)
            (folder / f"{split}.{language}").write_text(text, encoding="utf-8")
