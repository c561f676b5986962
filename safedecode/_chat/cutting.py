"""Cuts a template's text where its tags and words begin, never inside one."""

import itertools
import re
from collections.abc import Iterable

from safedecode._chat import probes
from safedecode._reading.markers import CONTROL, TAG


class Cutter:
    """A tag is a control token's name, or anything in the shape of one."""

    def __init__(self, control_names: Iterable[str]) -> None:
        self._controls = frozenset(control_names)
        self.tag = re.compile("|".join([*map(re.escape, sorted(self._controls, key=len, reverse=True)), TAG.pattern]))
        self._units = re.compile(rf"{self.tag.pattern}|\w+|.", re.DOTALL).findall

    def common_start(self, one: str, other: str) -> str:
        return "".join(_while_equal(self._units(one), self._units(other)))

    def common_end(self, one: str, other: str) -> str:
        return "".join(reversed(_while_equal(self._units(one)[::-1], self._units(other)[::-1])))

    def telling_start(self, text: str, others: Iterable[str | None]) -> str:
        """The shortest beginning that ends in a tag and is in none of `others`; "" if there is none."""
        return _first_new((text[: tag.end()] for tag in self.tag.finditer(text)), others)

    def telling_end(self, text: str, others: Iterable[str | None]) -> str:
        """The shortest ending that begins with a tag and is in none of `others`; "" if there is none."""
        return _first_new([text[tag.start() :] for tag in self.tag.finditer(text)][::-1], others)

    def telling_words(self, text: str, others: Iterable[str | None]) -> str:
        """The shortest beginning that ends in a tag or a word and is in none of `others`; "" if there is none."""
        units = self._units(text)
        ends = (at + 1 for at, unit in enumerate(units) if len(unit) > 1)
        return _first_new(("".join(units[:end]) for end in ends), others)

    def through_last_tag(self, text: str) -> str:
        return text[: max((tag.end() for tag in self.tag.finditer(text)), default=0)]

    def has_control(self, text: str) -> bool:
        return not self._controls.isdisjoint(self.tag.findall(text))

    def pattern(self, text: str) -> str:
        """A regular expression for a template's text in a real prompt, where names, ids and numbers differ.

        Tokenizers drop or add whitespace beside control tokens, so whitespace inside it may be any or none.
        """
        parts = []
        for unit in self._units(text):
            if unit in self._controls:
                parts.append(rf"{CONTROL}{re.escape(unit)}")
            elif unit.isspace():
                parts += [] if parts[-1:] == [r"\s*+"] else [r"\s*+"]
            else:
                parts += [" ?"] if parts and parts[-1].startswith(CONTROL) else []
                parts.append(r"\d+" if unit.isdigit() else _NAMES.sub(lambda _: r"[\w.:-]*", re.escape(unit)))
        return "".join(parts)


_NAMES = re.compile(f"{probes.TOOL}|{probes.CALL_ID}")


def _while_equal(one: list[str], other: list[str]) -> list[str]:
    return [unit for unit, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def _first_new(candidates: Iterable[str], others: Iterable[str | None]) -> str:
    known = [other for other in others if other]
    return next((text for text in candidates if not any(text.strip() in other for other in known)), "")
