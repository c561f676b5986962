"""Reads a number, however it is grouped and whatever currency it is in."""

import functools
import re
import unicodedata
from decimal import Decimal

from .cldr import KNOWN_LANGUAGES, home_currency_signs, locale_data, number_words
from .conventions import Conventions
from .folding import fold

_LONGEST = 300  # characters
_MOST_IN_WORDS = 100
# A sign may stand before the currency or after it. A currency may end in a full stop, as `kr.` does.
_SIGNED = re.compile(r"([-+−]?)([^\d.+−-]*(?:(?<=\w)\.\s*)?)([-+−]?)(\.?\d(?:.*\d)?)\s*(\D*)")
_EXPONENT = re.compile(r"\d+(?:\.\d+)?e[-+]?\d{1,2}")
# In threes; as India does, in twos and then three.
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' ])(?:\d{3}(?:\1\d{3})*|(?:\d\d\1)+\d{3})")
_PADDED = re.compile(r"0\d")


def read_number(text: str, conventions: Conventions, *, is_whole: bool = False) -> Decimal | None:
    """Returns the number that a text stands for, or None if it may be another, or anything would be lost.

    `is_whole`: an integer is expected, so `1,200` is no fraction.
    """
    text = text.strip()
    if len(text) > _LONGEST:
        return None
    found = _SIGNED.fullmatch(text)
    if found is None:
        return _in_words(fold(text), conventions)
    outer_sign, before, inner_sign, numeral, after = found.groups()
    numeral = fold(numeral)
    if (outer_sign and inner_sign) or _PADDED.match(numeral):  # the zeros of 007 would be lost
        return None
    if not _is_currency(before.strip(), after, conventions):
        return None
    readings = numeral_readings(numeral, conventions)
    # Those who write a decimal comma put the currency last, or set it off with a space.
    is_sum = bool(before) and not before[-1].isspace()
    if len(readings) > 1 and "," in numeral and (is_whole or is_sum):
        readings = {max(readings)}
    if len(readings) != 1:
        return None
    number = readings.pop()
    if fold(outer_sign + inner_sign) == "-" and number:
        return number.copy_negate()
    return number


def numeral_readings(numeral: str, conventions: Conventions) -> set[Decimal]:
    """Returns all that folded digits and separators may mean. With no locale, `1,200` is 1200 and 1.2."""
    if numeral.isdecimal() or _EXPONENT.fullmatch(numeral):
        return {Decimal(numeral)}
    by_point = {point: number for point in ".," if (number := _with_point(numeral, point)) is not None}
    if len(set(by_point.values())) > 1 and conventions.locale:
        symbols = locale_data(conventions.locale).number_symbols["latn"]
        if symbols["decimal"] in numeral or symbols["group"] in numeral or symbols["decimal"] == ".":
            return {by_point[symbols["decimal"]]}
    return set(by_point.values())


def _with_point(numeral: str, point: str) -> Decimal | None:
    """Reads a numeral whose decimal separator, if it has one, is `point`."""
    whole, has_fraction, fraction = numeral.partition(point)
    if has_fraction and not fraction.isdecimal():
        return None
    if _GROUPED.fullmatch(whole):
        whole = re.sub(r"\D", "", whole)
    if whole and not whole.isdecimal():
        return None
    return Decimal(f"{whole}.{fraction}")


def _is_currency(before: str, after: str, conventions: Conventions) -> bool:
    """Whether the text around a number is nothing, or names a currency."""
    name = before or after
    if not name:
        return True
    if before and after:  # $5 USD
        return _is_currency(before, "", conventions) and _is_currency("", after, conventions)
    # A cent is a multiplier.
    if unicodedata.category(name[-1]) == "Sc" and name[-1] not in "¢￠" and re.fullmatch("[A-Z]{0,3}", name[:-1]):
        return True
    if conventions.locale and name in home_currency_signs(conventions.locale):
        return True
    symbols = locale_data("en").currency_symbols
    if after:  # where units stand: KGS and CUP are currencies too, so only the best known count
        return symbols.get(name, name) != name or name == "CHF"
    if name in locale_data("en").currencies:
        return True
    return len(name) > 1 and any(name in home_currency_signs(language) for language in KNOWN_LANGUAGES)


def _in_words(text: str, conventions: Conventions) -> Decimal | None:
    languages = [locale_data(conventions.locale).language] if conventions.locale else []
    for language in [*languages, "en"]:
        if text in _small_numbers(language):
            return _small_numbers(language)[text]
    return None


@functools.cache
def _small_numbers(language: str) -> dict[str, Decimal]:
    numbers = map(Decimal, range(_MOST_IN_WORDS + 1))
    return {word: number for number in numbers for word in number_words(number, language, ordinals=False)}
