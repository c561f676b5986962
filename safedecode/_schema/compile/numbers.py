"""Reading a number as it is being written, and the fewest characters that make it fit."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from fractions import Fraction

from safedecode._schema.compile.shapes import EnumShape, NumberShape, Taken
from safedecode._schema.compile.spelling import spell
from safedecode._schema.compile.work import spend

MAX_DIGITS = 300
# Up to this length a number survives being read as a double, even after one more token.
_SAFE_DIGITS = 12
_ODD = re.compile(rb"-0[0.]*$|[-\d.]+[eE]").match
_LAYOUT_WORK = 10
# llguidance holds bounds as doubles, and prints them as patterns.
_GRAMMAR_RANGE = 1_000_000_000_000_000
_GRAMMAR_STEP = 1000
_NUMBER = re.compile(rb"-?(?:0|[1-9]\d*)((?:\.\d+)?(?:[eE][+-]?\d{1,3})?)")


def read_number(shape: NumberShape, text: bytes) -> bytes | None:
    """The canonical spelling of `text`, if it is a whole number of this shape."""
    found = _NUMBER.fullmatch(text)
    if not found or len(text) > MAX_DIGITS or (shape.integer and found[1] and _without_fraction(text) == text):
        return None
    value = float(text) if found[1] else int(text)
    if not math.isfinite(value) or not shape.holds(value):
        return None
    return None if _is_negative_zero(text) and (shape.low or shape.high) else spell(value)


def finish_number(shape: NumberShape, text: bytes, taken: Taken = ()) -> bytes | None:
    """The fewest characters that complete `text` to a number that is not `taken`."""
    for candidate in itertools.chain([text], _continuations(shape, text, len(taken) + 2)):
        value = read_number(shape, candidate)
        if value is not None and value not in taken:
            return candidate[len(text) :]
    return None


def read_word(shape: EnumShape | NumberShape, text: bytes) -> bytes | None:
    """The canonical spelling of a number, `true`, `false` or `null`, if it is a whole one of this shape."""
    if isinstance(shape, NumberShape):
        return read_number(shape, text)
    word = _without_fraction(text)
    return word if word in shape.words else None


def finish_word(shape: EnumShape | NumberShape, text: bytes, taken: Taken) -> bytes | None:
    if isinstance(shape, NumberShape):
        return finish_number(shape, text, taken)
    spend(len(shape.words))
    ways = itertools.chain([text], shape.words, [text + b"0"])
    words = ((way, read_word(shape, way)) for way in ways if way.startswith(text))
    return next((way[len(text) :] for way, word in words if word and word not in taken), None)


def is_extreme(text: bytes) -> bool:
    """Whether one more token could make a number that the grammar takes, and that is read as another."""
    return len(text) >= _SAFE_DIGITS or _ODD(text) is not None


def grammar_can_hold(number: Fraction | float) -> bool:
    return number == 0 or (-_GRAMMAR_RANGE < number < _GRAMMAR_RANGE and not -1 <= number * _GRAMMAR_RANGE <= 1)


def grammar_step(shape: NumberShape) -> int | None:
    step = shape.step
    return int(step) if step and step.denominator == 1 and step <= _GRAMMAR_STEP else None


def is_beyond_grammar(shape: NumberShape) -> bool:
    """Whether even a short number can pass the grammar and still not fit."""
    if shape.step and not grammar_step(shape):
        return True
    if shape.step and shape.low and -shape.step <= shape.low[0] < 0:
        return True  # a minus sign may lead to nothing but -0
    if shape.integer and not shape.step:
        return False
    bounds = [(shape.low[0], 1)] if shape.low else []
    bounds += [(shape.high[0], -1)] if shape.high else []
    return any(not grammar_can_hold(bound) and bound * sign > -1 for bound, sign in bounds)


def _is_negative_zero(text: bytes) -> bool:
    """llguidance takes it for a number below zero."""
    return text.startswith(b"-0") and not text.strip(b"-0.")


def _without_fraction(text: bytes) -> bytes:
    """1 for 1.0, provided that a double holds the number exactly."""
    whole = re.fullmatch(rb"(-?\d+)\.0+", text) if b"." in text else None
    return whole[1] if whole and int(whole[1]) == float(text) else text


def _continuations(shape: NumberShape, text: bytes, count: int) -> Iterator[bytes]:
    """Numbers that begin with `text` and lie in range, shortest first; at most `count` for each length."""
    if b"e" in text.lower():
        yield from (b"%s%d" % (text, digit) for digit in range(10))
        return
    if not re.fullmatch(rb"-?(\d+\.?\d*)?", text):
        return
    whole, point, decimals = text.decode().lstrip("-").partition(".")
    if point and shape.integer:
        yield text + b"0"
        return
    marks = [bound[0] for bound in (shape.low, shape.high) if bound] + [shape.step or Fraction(1)]
    spare = len(str(count))
    most_whole = 0 if point or whole == "0" else max(len(str(abs(int(mark)))) for mark in marks) + spare
    most_decimals = 0 if shape.integer else max(len(str(mark.denominator)) for mark in marks) + spare
    signs = [-1] if text.startswith(b"-") else [1] if text else [1, -1]
    layouts = itertools.product(signs, range(not whole, most_whole + 1), range(most_decimals + 1))
    spend(_LAYOUT_WORK * (most_whole + 1) * (most_decimals + 1))
    for sign, more, places in sorted(layouts, key=lambda way: (way[0] < 0) + way[1] + way[2] + (way[2] > 0)):
        known, scale = int(whole + decimals or 0) * 10 ** (more + places), len(decimals) + places
        first = known if whole or more == 1 else 10 ** (more + places - 1)
        fitting = _magnitudes(shape, sign, 10**scale, first, known + 10 ** (more + places) - 1)
        for magnitude in fitting[:count]:
            spend(_LAYOUT_WORK)
            digits = str(magnitude).zfill(scale + 1)
            body = f"{digits[:-scale]}.{digits[-scale:]}" if scale else digits
            number = ("-" * (sign < 0) + body).encode()
            if number.startswith(text):
                yield number


def _magnitudes(shape: NumberShape, sign: int, scale: int, first: int, last: int) -> range:
    """Each m from `first` to `last` for which sign * m / scale lies within the bounds and on a step."""
    floor, ceiling = (shape.low, shape.high) if sign > 0 else (shape.high, shape.low)
    if floor:
        first = max(first, math.ceil(sign * floor[0] * scale))
    if ceiling:
        last = min(last, math.floor(sign * ceiling[0] * scale))
    stride = (shape.step * scale).numerator if shape.step else 1
    return range(first + -first % stride, last + 1, stride)
