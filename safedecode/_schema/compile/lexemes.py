"""The strings and whole numbers of a schema, as regular expressions over JSON text."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator

from safedecode._schema.compile.characters import Ranges, complement, rust_class
from safedecode._schema.compile.patterns import Pattern, to_rust
from safedecode._schema.compile.shapes import EnumShape, NumberShape, Shape, StringShape
from safedecode._schema.compile.spelling import escape

# What may follow a whole number, as in 1.0. It is bounded so that no model runs on in zeros.
ZERO_FRACTION = r"\.0{1,6}"

_ESCAPED: Ranges = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C), (0x7F, 0x7F))
_HEX = "[0-9a-fA-F]"
_CODE_POINT = (
    rf"[0-9a-cA-CefEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}"
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"  # a surrogate comes in a pair
)
_CHARACTER = rf'(?:[^"\\\x00-\x1F\x7F]|\\(?:["\\bfnrt]|u(?:{_CODE_POINT})))'
# Generated schemas say "unlimited" with the largest integer, which is too large for llguidance.
_UNLIMITED = 2**31 - 1


def literals(texts: Iterable[bytes]) -> str:
    return " | ".join(json.dumps(text.decode(), ensure_ascii=False) for text in texts)


def repeats(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None or most >= _UNLIMITED else most}}}"


def string_lexeme(shape: StringShape) -> str:
    """Under a pattern each character has one spelling, or an escape could smuggle a string past it."""
    parts = [*map(_matching, shape.patterns)]
    if shape.least or shape.most is not None or not parts:
        character = _spellings(complement(())) if shape.barred else _CHARACTER
        parts.append(f'/"{character}{repeats(shape.least, shape.most)}"/')
    barred = f" & ~({' | '.join(map(_matching, shape.barred))})" if shape.barred else ""
    return " & ".join(parts) + barred


def bare_lexeme(shape: Shape) -> str:
    if not isinstance(shape, StringShape):
        return literals(
            text.encode(errors="replace") for text in (shape.strings if isinstance(shape, EnumShape) else ())
        )
    parts = [f"/(?:{to_rust(pattern.tree)})/" for pattern in shape.patterns]
    if shape.least or shape.most is not None or not parts:
        parts.append(f"/(?s:.){repeats(shape.least, shape.most)}/")
    return " & ".join(parts)


def integer_regex(shape: NumberShape) -> str:
    """The whole numbers within the bounds."""
    low, high = shape.low, shape.high
    if not (low or high):
        return "-?(?:0|[1-9][0-9]*)"
    least = low and (math.floor(low[0]) + 1 if low[1] else math.ceil(low[0]))
    most = high and (math.ceil(high[0]) - 1 if high[1] else math.floor(high[0]))
    below = _naturals(1 if most is None else max(-most, 1), None if least is None else -least)
    ways = [*_naturals(max(least or 0, 0), most), *("-" + way for way in below)]
    return f"(?:{'|'.join(ways)})"


def _naturals(least: int, most: int | None) -> Iterator[str]:
    """Cuts the range into blocks such as 1200 to 1299, each some digits and then any."""
    digits = len(str(least))
    if most is None:
        yield f"[1-9][0-9]{{{digits},}}"
        most = 10**digits - 1
    while least <= most:
        free = 0
        while least and not least % 10 ** (free + 1) and least + 10 ** (free + 1) - 1 <= most:
            free += 1
        head, first = divmod(least // 10**free, 10)
        count = min(10 - first, (most - least + 1) // 10**free)
        yield f"{head or ''}[{first}-{first + count - 1}][0-9]{{{free}}}"
        least += count * 10**free


def _matching(pattern: Pattern) -> str:
    return f'/"(?:{to_rust(pattern.tree, _spellings)})"/'


def _spellings(ranges: Ranges) -> str:
    others = complement(ranges)
    escaped = complement([*others, *complement(_ESCAPED)])
    escapes = (escape(chr(code)).decode() for low, high in escaped for code in range(low, high + 1))
    ways = [rust_class(complement([*others, *_ESCAPED])), *(text.replace("\\", r"\\") for text in escapes)]
    return f"(?:{'|'.join(ways)})"
