"""Scalars as JSON text."""

import json
from decimal import Decimal
from fractions import Fraction

Constant = str | int | float | bool | None


def exactly(number: float) -> Fraction:
    """The number as it is written, rather than as it is stored: 0.1 is a tenth."""
    return Fraction(repr(number))


def escape(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False)[1:-1].replace("\x7f", "\\u007f").encode(errors="replace")


def spell(value: Constant) -> bytes:
    """The shortest spelling of a scalar. Equal values are spelt alike."""
    if isinstance(value, str):
        return b'"%s"' % escape(value)
    if isinstance(value, float):
        return (str(int(exactly(value))) if value.is_integer() else format(Decimal(repr(value)), "f")).encode()
    return json.dumps(value).encode()
