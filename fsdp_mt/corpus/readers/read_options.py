"""What says which language a column holds, when the file's own labels don't."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fsdp_mt.corpus.languages import fits, is_language
from fsdp_mt.corpus.pairs import Pair
from fsdp_mt.errors import OptionError

logger = logging.getLogger(__name__)

_ROLES = [("source", "target"), ("src", "tgt"), ("src", "trg")]
_CODE = r"[A-Za-z]{2,3}(?:_[A-Z][A-Za-z]{1,3})?"
_CODE_AT_END = re.compile(r"[a-z]{4,}(?:[_.]| ?\()([a-z]{2,3}(?:[-_]\w+)?)\)?")  # like text_en
_PAIR_IN_NAME = re.compile(rf"(?<![A-Za-z])(?=({_CODE})([-_2])({_CODE})(?![A-Za-z]))")


@dataclass(frozen=True)
class ReadOptions:
    """The user's word on how to read files."""

    pairs: Sequence[Pair]
    columns: Mapping[str, str] = field(default_factory=dict)  # each language's name or number
    quotes: str | None = None  # "csv" or "literal", where the default won't do
    may_assume: bool = True  # that a file which names no languages has those of `pairs`
    _said: set[str] = field(default_factory=set, repr=False, compare=False)

    def wants(self, label: str) -> bool:
        return any(fits(label, language) for pair in self.pairs for language in pair)

    def relabel(self, labels: Sequence[str], path: Path) -> tuple[str, ...]:
        """The labels, with languages for those of --columns, source and target, or text_en."""
        names = [label.strip().lower() for label in labels]
        languages = self._by_given_name(names)
        if not languages and sum(map(self.wants, labels)) < 2:
            languages = self._by_role(names, path) or self._by_code_at_end(names)
        return tuple(map(languages.get, names, map(str.strip, labels)))

    def _by_given_name(self, names: list[str]) -> dict[str, str]:
        given = {column.lower(): language for language, column in self.columns.items()}
        return {name: given[name] for name in names if name in given and not name.isdecimal()}

    def _by_role(self, names: list[str], path: Path) -> dict[str, str]:
        if not (roles := roles_in(names)):
            return {}
        numbered = [(int(c), code) for code, c in self.columns.items() if c.isdecimal()]
        if languages := {names[n - 1]: code for n, code in numbered if n <= len(names)}:
            return languages
        order = self.order(path, " and ".join(roles))
        return dict(zip(roles, order, strict=True)) if order else {}

    def _by_code_at_end(self, names: list[str]) -> dict[str, str]:
        matches = filter(None, map(_CODE_AT_END.fullmatch, names))
        return {match[0]: match[1] for match in matches if self.wants(match[1])}

    def label_sides(
        self, names: Sequence[str], codes: Sequence[str], path: Path
    ) -> tuple[str, ...]:
        """The languages of a bilingual format's two sides. A code that the file lacks is "".

        --columns may call a side by its code. The format's name for it counts only where the file
        names no language, because the flag may be meant for another file.
        """
        given = {column.lower(): language for language, column in self.columns.items()}
        source, target = (
            given.get(code.lower()) or (code if is_language(code) else given.get(name, code))
            for name, code in zip(names, codes, strict=True)
        )
        if source and target:
            return source, target
        if not (source or target):
            return tuple(self.order(path, " and ".join(names)) or names)
        known, name = source or target, names[bool(source)]
        ways = (way for pair in self.pairs for way in (pair, pair.reversed()))
        if (
            len(others := {other for own, other in ways if fits(known, own)}) == 1
            and self.may_assume
        ):
            (other,) = others
            self.warn(
                f"{path} doesn't name the language of its {name}, so that is read as {other}. If "
                f"that is wrong, give --columns LANG={name}."
            )
            return source or other, target or other
        return source or name, target or name

    def order(self, path: Path, columns: str) -> Pair | None:
        """The languages of two unlabelled columns: as in the file's name, or the only pair's."""
        for first, joint, second in reversed(_PAIR_IN_NAME.findall(path.name)):
            if all(self.wants(c) or (joint == "-" and is_language(c)) for c in (first, second)):
                return Pair(first, second)
        pair = self.pairs[0]
        if set(self.pairs) - {pair, pair.reversed()} or not self.may_assume:
            return None
        self.warn(
            f"{path} doesn't name its languages, so {columns} are read as {pair.source} and "
            f"{pair.target}. If that is wrong, give --columns."
        )
        return pair

    def warn(self, message: str) -> None:
        """Say it once, although a file is read several times."""
        if message not in self._said:
            self._said.add(message)
            logger.warning(message)


def roles_in(labels: Sequence[str]) -> tuple[str, str] | None:
    """The two labels that say "source" and "target", in lower case, if there are such."""
    names = {label.strip().lower() for label in labels}
    return next((roles for roles in _ROLES if names.issuperset(roles)), None)


def parse_columns(text: str) -> dict[str, str]:
    """The column of each language in a list like "en=2,de=3" or "en=Original,de=Final"."""
    items = [re.fullmatch(r"\s*(\w+)=(?!0+\s*$)(.*\S)\s*", item) for item in text.split(",")]
    columns = {item[1]: item[2] for item in items if item}
    if len(set(columns.values())) < len(items):
        raise OptionError(
            f"--columns {text} must give each language a column of its own, by name or by number "
            "from 1: en=2,de=3."
        )
    return columns
