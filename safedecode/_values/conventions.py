"""What a caller may say about a text, to settle what its dates and numbers leave open."""

import contextlib
import datetime
import re
from dataclasses import dataclass
from typing import Self

from safedecode._base import PolicyError

YEARS = range(1500, 2400)  # any other is more likely of another calendar

_LOCALE = re.compile(r"[A-Za-z]{2,3}(?:[_-][A-Za-z0-9]{2,8}){0,3}")


@dataclass(frozen=True)
class Conventions:
    """`locale` says how the text writes dates and numbers. `today` is the day from which `tomorrow` counts."""

    locale: str | None = None
    today: datetime.date | None = None

    @classmethod
    def of(cls, locale: object = None, today: object = None) -> Self:
        """Checks a caller's options. Raises PolicyError."""
        return cls(_checked_locale(locale), _checked_day(today))


def _checked_locale(locale: object) -> str | None:
    """Returns the locale's usual name: `en_GB` for `en-gb`."""
    if locale is None:
        return None
    from babel import Locale, UnknownLocaleError

    error = PolicyError(f"locale must name a known locale, such as 'en_GB' or 'de', got {locale!r:.100}")
    if not (isinstance(locale, str) and _LOCALE.fullmatch(locale)):
        raise error
    try:
        return str(Locale.parse(locale.replace("-", "_")))
    except (ValueError, UnknownLocaleError):
        raise error from None


def _checked_day(today: object) -> datetime.date | None:
    if today is None:
        return None
    day = today
    if isinstance(today, datetime.datetime):
        day = today.date()
    elif isinstance(today, str):
        with contextlib.suppress(ValueError):
            day = datetime.date.fromisoformat(today)
    if not isinstance(day, datetime.date):
        raise PolicyError(f"today must be a date, or one written as '2025-03-04', got {today!r:.100}")
    if day.year not in YEARS:
        raise PolicyError(f"today must be a date in the years {YEARS[0]} to {YEARS[-1]}, got {day}")
    return day
