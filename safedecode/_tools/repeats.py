"""Pushes against a tool call that the last turns have already made, each time with the same result.

The push comes as late as it can, on the tokens that would end the call's last free value, so that other calls stay
the model's own. If the call has no such value, or that push has been tried, it is against opening any call.
"""

import itertools
import re
from typing import NamedTuple, Self

import numpy as np

from safedecode._base.adjustment import Adjustment, Ids
from safedecode._base.errors import SchemaError
from safedecode._base.forking import Forkable
from safedecode._chat import Prompt
from safedecode._reading import Reader
from safedecode._tools.syntax import ID, INDEX, MARKER, learn_syntax
from safedecode._vocabulary import Vocabulary

_OPENER_PUSH = 8.0  # logits, for each time that the call was made again in spite of it
_HEADER_LENGTH = 256  # bytes before a call's arguments, in which its name must be
_CONTEXT = 9  # characters that tell an id from an argument, or from a number in a result
_LONGEST_HEAD = 32  # bytes of a value that one token may hold, along with its end
_STOP = re.compile(rb'["\n<,\]}]')
_IS_XML = re.compile(r"[^{]*</")
_XML_VALUE = re.compile(r"\b(?i:true|false|none|null)\b|(\w++|\S)\s*</(?![^<>]*(?:key|call|func|invoke))")
# The name and the keys are matched only to be passed over.
_JSON_VALUE = re.compile(
    rf'(?:^\{{|(?<={ID}",))\s*"\w*name":\s*"[^"]*"|"(?:[^"\\]|\\.)*"\s*:|"((?:[^"\\]|\\.)*)"|(-?\d[\d.]*)'
)


class _Exchange(NamedTuple):
    """Less whitespace and ids."""

    calls: bytes
    results: bytes


class _LastValue(NamedTuple):
    names: list[bytes]  # the words before the arguments
    endings: dict[bytes, Ids]  # by the text that they follow, the tokens that would end the value


class RepeatGuard(Forkable):
    """`pushing`: whether the next token is pushed."""

    __slots__ = ("_bans", "_is_control", "_length", "_may_open", "_openers", "_said", "_strength", "_value", "pushing")

    @classmethod
    def of(cls, most: int | None, prompt: Prompt, vocabulary: Vocabulary, *, is_bound: bool = False) -> Self | None:
        """None unless the prompt ends in `most` such calls. `is_bound`: a schema may leave a value no way on."""
        earlier = prompt.earlier_calls() if most else []
        if not most or len(earlier) < most:
            return None
        ids = vocabulary.table(_id_pattern)
        turns = [_without_ids(calls, results, ids) for calls, results in earlier]
        runs = [(turn, len(list(run))) for turn, run in itertools.groupby(turns)]
        *before, (last, count) = runs
        call = earlier[-1][0]
        if count < most:
            # The last push only made the model vary its call, to no effect.
            was_in_vain = before and before[-1][1] >= most and before[-1][0].results == last.results
            return cls(vocabulary, call, None, count) if was_in_vain else None
        value = _last_value(ids.sub(ID, call), vocabulary)
        relapses = sum(turn == last and times >= most for turn, times in before)
        return cls(vocabulary, call, value, relapses + (count - most) * (is_bound or not value) + (not value))

    def __init__(self, vocabulary: Vocabulary, call: str, value: _LastValue | None, failures: int) -> None:
        self._value = value
        self._length = _HEADER_LENGTH + max(map(len, value.endings), default=0) if value else 1
        self._strength = _OPENER_PUSH * failures
        self._openers = _openers(call, vocabulary) if failures else np.empty(0, np.int64)
        self._is_control = vocabulary.special.issuperset(self._openers.tolist())
        self._said = b""
        self._bans: list[Ids] = []
        self._may_open = self.pushing = bool(failures)

    def accept(self, piece: bytes, reader: Reader) -> None:
        is_reasoning = reader.part == "reasoning"
        self._said = said = b"" if is_reasoning else (self._said + b"".join(piece.split()))[-self._length :]
        endings = self._value.endings.items() if self._value else ()
        self._bans = [tokens for text, tokens in endings if said.endswith(text)]
        if self._bans and self._value and not all(name in said for name in self._value.names):
            self._bans = []
        is_outside = bool(self._strength) and not is_reasoning and reader.part != "call"
        self._may_open = is_outside and (self._is_control or reader.at_line_start or not said)
        self.pushing = bool(self._bans) or (self._may_open and (reader.at_line_start or not said))

    def push(self, adjustment: Adjustment) -> None:
        for tokens in self._bans:
            adjustment.ban(tokens)
        if self._may_open:
            adjustment.shift(self._openers, np.full(len(self._openers), -self._strength, np.float32))


def build_tool_tables(vocabulary: Vocabulary) -> None:
    """Builds now what the first push would otherwise wait for."""
    vocabulary.table(_id_pattern)
    vocabulary.table(_stops)


def _id_pattern(vocabulary: Vocabulary) -> re.Pattern[str]:
    try:
        syntax = vocabulary.table(learn_syntax)
    except SchemaError:
        return re.compile("(?!)")
    texts = (syntax.opener, syntax.middle, "}" + syntax.closer)
    holes = [(text, hole) for text in texts for hole in re.finditer(f"[{ID}{INDEX}]", text)]
    sides = [(text[: hole.start()][-_CONTEXT:], text[hole.end() :][:2]) for text, hole in holes]
    return re.compile("|".join(rf"(?<={re.escape(lead)})[\w-]+(?={re.escape(end)})" for lead, end in sides) or "(?!)")


def _without_ids(calls: str, results: str, ids: re.Pattern[str]) -> _Exchange:
    for found in ids.finditer(calls):
        results = results.replace(calls[max(min(found.start(), found.end() - _CONTEXT), 0) : found.end()], "", 1)
    return _Exchange(_squeezed(ids.sub("", calls)), _squeezed(results))


def _last_value(call: str, vocabulary: Vocabulary) -> _LastValue | None:
    """The last string or number in a call's arguments, which a model can go on writing."""
    pattern, start = (_XML_VALUE, 0) if _IS_XML.match(call) or "{" not in call else (_JSON_VALUE, call.index("{"))
    values = [value for value in pattern.finditer(call[start:]) if value.lastindex and ID not in value[0]]
    if not values:
        return None
    end = start + values[-1].end(values[-1].lastindex or 0)
    start = max(start, call.rfind(ID, 0, end) + 1)
    text, rest = _squeezed(call[start:end]), call[end:].encode(errors="replace")
    # To go on to another argument is to make another call.
    goes_on = (False, True) if rest.lstrip(b'" \n').startswith(b",") else (False,)
    table, endings = vocabulary.table(_stops), dict[bytes, list[int]]()
    for size, stop, comma in itertools.product(range(_LONGEST_HEAD), {rest[:1], rest.lstrip()[:1]}, goes_on):
        if size <= len(text) and (tokens := table.get((text[len(text) - size :], stop, comma))):
            endings.setdefault(text[: len(text) - size], []).extend(tokens)
    names = [word.encode() for word in re.findall(r"[\w.-]+", MARKER.sub(" ", call[:start])) if word != "json"]
    return _LastValue(names, {text: np.unique(tokens) for text, tokens in endings.items()})


def _stops(vocabulary: Vocabulary) -> dict[tuple[bytes, bytes, bool], list[int]]:
    """Tokens by what they hold before a byte that may end a value, that byte, and whether a comma follows it."""
    table: dict[tuple[bytes, bytes, bool], list[int]] = {}
    for token, piece in enumerate(vocabulary.pieces):
        for stop in _STOP.finditer(piece):
            key = b"".join(piece[: stop.start()].split()), stop[0], piece.startswith(b",", stop.end())
            table.setdefault(key, []).append(token)
    return table


def _openers(call: str, vocabulary: Vocabulary) -> Ids:
    """The tokens with which the call could begin: a control token, or else any that spell its start."""
    text = call.lstrip().encode(errors="replace")
    controls = [token for token in vocabulary.special if (name := vocabulary.pieces[token]) and text.startswith(name)]
    heads = (space + text[:size] for space in (b"", b" ") for size in range(1, min(len(text), _HEADER_LENGTH)))
    return np.array(controls or [vocabulary.ids[head] for head in heads if head in vocabulary.ids], np.int64)


def _squeezed(text: str) -> bytes:
    return b"".join(text.encode(errors="replace").split())
