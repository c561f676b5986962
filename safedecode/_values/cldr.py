"""Each language's words for dates, times and numbers, folded. They come from Unicode's CLDR.

Babel and unicode-rbnf are imported when first needed, and a language is loaded when first asked for.
"""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple, TypeVar

from safedecode._languages import LANGUAGES, load_language
from .conventions import Conventions
from .folding import fold

T = TypeVar("T")

# Those that are tried with no locale. Croatian is there because its `listopad` is another month than Poland's.
KNOWN_LANGUAGES = (*LANGUAGES, "hr", "ms")
WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")  # as CLDR names them

_HOUR = 3600
_WIDTHS = ("wide", "abbreviated")
_LITERAL_OR_FIELD = re.compile(r"'([^']*)'|[A-Za-z]+|\{\d\}")
_WORD = re.compile(r"[^\s\d,./:()\-]+")


class DayPeriod(NamedTuple):
    """The hours of a word such as `evening`. The `end` may lie past midnight."""

    start: float
    end: float


@dataclass(frozen=True, eq=False)
class CalendarWords:
    """One locale's. A word's last full stop is left out."""

    locale: str
    months: dict[str, int]
    weekdays: dict[str, int]  # Monday is 0
    days: dict[str, int]  # `tomorrow` is 1
    relative_weekdays: dict[str, tuple[int, int]]  # the weekday, and the weeks from this one: `next Monday` is (0, 1)
    relative_months: dict[str, int]  # `next month` is 1
    relative_weeks: dict[str, int]
    periods: dict[str, list[DayPeriod]]
    moments: dict[str, int]  # `noon` is 12
    fillers: frozenset[str]  # they stand in a date and say nothing, as `of` does


@functools.cache
def locale_data(name: str) -> Any:
    from babel import Locale

    return Locale.parse(name)


def locale_groups(conventions: Conventions) -> list[tuple[str, ...]]:
    """Returns the locales in which a word is sought. A group counts only if those before it do not know the word."""
    own = [(conventions.locale,)] if conventions.locale else []
    return [*own, ("en",), KNOWN_LANGUAGES]


def agreed_reading(text: str, read: Callable[[CalendarWords], T | None], conventions: Conventions) -> T | None:
    """Returns what `read` makes of a text, unless the languages that can read it disagree."""
    if not any(map(str.isalpha, text)):  # it reads the same in all of them
        return read(calendar_words(conventions.locale or "en"))
    for group in locale_groups(conventions):
        readings = {read(calendar_words(locale)) for locale in group} - {None}
        if len(readings) == 1:
            return readings.pop()
        if readings:
            break
    return None


@functools.cache
def calendar_words(locale: str) -> CalendarWords:
    data = locale_data(locale)
    days = dict(_relative_names(locale, "day"))
    relative_weekdays = {
        name: (weekday, weeks)
        for weekday, field in enumerate(WEEKDAYS)
        for name, weeks in _relative_names(locale, field)
    }
    periods, moments = _day_periods(data)
    return CalendarWords(
        locale=locale,
        months=_months(data),
        weekdays={name: weekday for weekday, name in _names(data.days)},
        days=days | _more_days(data.language),
        relative_weekdays=relative_weekdays,
        relative_months=dict(_relative_names(locale, "month")),
        relative_weeks=dict(_relative_names(locale, "week")),
        periods=periods,
        moments=moments,
        fillers=_fillers(data),
    )


def field_order(locale: str) -> str:
    """Returns the order of a date in digits: `dmy`, `mdy` or `ymd`."""
    pattern = locale_data(locale).date_formats["short"].pattern.lower()
    return "".join(sorted("dmy", key=pattern.find))


def number_words(number: Decimal, language: str, *, ordinals: bool = True) -> set[str]:
    """Returns the number in words, in every gender and case."""
    from unicode_rbnf.engine import RbnfError

    speller = _speller(language)
    if speller is None:
        return set()
    spellings = set()
    for name, rules in speller.rulesets.items():
        if rules.is_private or not name.startswith("spellout") or ("ordinal" in name and not ordinals):
            continue
        try:
            spellings.add(fold(speller.format_number(number, ruleset_names=[name]).text))
        except (RbnfError, ArithmeticError, RecursionError, ValueError):  # these rules do not reach that far
            continue
    return {spelling for spelling in spellings if any(map(str.isalpha, spelling))}


@functools.cache
def multipliers(locale: str) -> dict[str, int]:
    """Returns the words and letters that scale a number, such as `million` and `k`."""
    found: dict[str, int] = {}
    for plurals in locale_data(locale).compact_decimal_formats.values():
        for patterns in plurals.values():
            for magnitude, pattern in patterns.items():
                word = _name(re.sub("[0']", "", pattern.pattern.partition(";")[0]))
                if word and (zeros := pattern.pattern.partition(";")[0].count("0")):
                    found[word] = int(magnitude) // 10 ** (zeros - 1)
    return found


@functools.cache
def home_currency_signs(locale: str) -> frozenset[str]:
    """Returns the code and the sign of the currency where the locale is at home, such as `MYR` and `RM`."""
    from babel.core import get_global, parse_locale
    from babel.numbers import get_territory_currencies

    data = locale_data(locale)
    likely = get_global("likely_subtags").get(data.language, data.language)
    territory = data.territory or parse_locale(likely)[1] or ""
    codes = get_territory_currencies(territory)
    return frozenset([*codes, *(data.currency_symbols.get(code, code) for code in codes)])


@functools.cache
def _speller(language: str) -> Any:
    from unicode_rbnf import RbnfEngine

    if language not in RbnfEngine.get_supported_languages():
        return None
    return RbnfEngine.for_language(language)


def _name(text: str) -> str:
    return fold(text).strip(" .")


def _names(contexts: Any) -> Iterator[tuple[Any, str]]:
    """Yields each key with each of its names, in a sentence and alone, long and short."""
    for context in ("format", "stand-alone"):
        for width in _WIDTHS:
            for key, name in contexts[context][width].items():
                yield key, _name(name)


def _months(data: Any) -> dict[str, int]:
    months = {name: month for month, name in _names(data.months) if not name.isdigit()}
    padded = {re.sub(r"(?<!\d)(?=\d(?!\d))", "0", name): month for name, month in months.items()}  # 03月
    if data.language == "en":
        months["sept"] = months["sep"] = 9
    return months | padded


def _relative_names(locale: str, field: str) -> Iterator[tuple[str, int]]:
    from babel.dates import get_relative_name

    for offset in range(-2, 3):
        if name := get_relative_name(field, offset, locale=locale):
            yield fold(name), offset


def _day_periods(data: Any) -> tuple[dict[str, list[DayPeriod]], dict[str, int]]:
    morning = DayPeriod(0, 12)
    afternoon = DayPeriod(12, 24)
    periods = {"am": [morning], "a.m": [morning], "pm": [afternoon], "p.m": [afternoon]}
    moments = {}
    rules = data.day_period_rules.get(None, {})
    for key, name in sorted(set(_names(data.day_periods))):
        if key in ("am", "pm"):
            periods.setdefault(name, []).extend(periods[key][:1])
        for rule in rules.get(key, []):
            if "at" in rule:
                hour = moments[name] = rule["at"] // _HOUR
                periods.setdefault(name, []).append(DayPeriod(hour, hour + 1))
            else:
                length = (rule["before"] - rule["from"]) / _HOUR % 24
                start = rule["from"] / _HOUR
                periods.setdefault(name, []).append(DayPeriod(start, start + length))
    return periods, moments


def _fillers(data: Any) -> frozenset[str]:
    patterns = [str(pattern) for pattern in (*data.date_formats.values(), *data.datetime_formats.values())]
    literals = (_LITERAL_OR_FIELD.sub(r" \1 ", pattern) for pattern in patterns)
    words = [word for literal in literals for word in _WORD.findall(fold(literal))]
    if data.language in LANGUAGES:  # people write more than CLDR's patterns have
        words += map(fold, load_language(data.language).lists.get("date_fillers", ()))
    return frozenset(words)


def _more_days(language: str) -> dict[str, int]:
    """Returns the names of days that CLDR lacks, such as `tonight`."""
    return dict(load_language(language).days) if language in LANGUAGES else {}
