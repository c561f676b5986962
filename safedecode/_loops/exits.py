"""Where and how the guard pushes: at a place where leaving keeps the text well-formed."""

import re
from typing import NamedTuple

import numpy as np

from safedecode._adjustment import Adjustment, Amounts, Ids
from safedecode._loops.json_moves import JsonMoves, run
from safedecode._reading import Reader, Zone
from safedecode._reading import json_grammar as grammar
from safedecode._reading.document import Document
from safedecode._vocabulary import Vocabulary

_LONGEST_TOKEN = 64
_KEYS_WATCHED = 64
_SENTENCE_END = re.compile(r"""[.!?。！？]["'”’)]*\s*\Z""".encode())
_LINE_MARKERS = re.compile(rb"(?:\A|\n)[ \t]*(?:[-*+>]|[0-9]+[.)])?[ \t]*\Z")
_TO_NEXT_ITEM = re.compile(rb'"?[\s\]}]*,')
_BORDER = re.compile(rb"[^0-9A-Za-z\x80-\xff]")


class Push(NamedTuple):
    """One step's push against a loop."""

    upcoming: bytes  # what the loop would write next; empty if it has wandered off its track
    strength: float
    numberless: bool = False  # a "0" in `upcoming` stands for any number
    item_depth: int = 0  # the depth of the JSON container whose items loop


def item_depth(document: Document | None, unit: bytes) -> int:
    """The depth of the container in which each turn of the loop adds an item; 0 if there is none."""
    if document is None:
        return 0
    state, comma_depths, shallowest = run(document.state, unit)
    is_level = state is not None and len(state.stack) == len(document.state.stack)
    return shallowest if is_level and shallowest in comma_depths else 0


def is_exit(reader: Reader, before: bytes, upcoming: bytes, *, urgent: bool) -> bool:
    """Whether to push between `before` and `upcoming`, outside JSON's items."""
    if reader.partial:
        return False
    if upcoming.isspace():
        return True
    has_lines = b"\n" in upcoming
    if has_lines and reader.document is None and _LINE_MARKERS.search(before) and upcoming[:1] != b"\n":
        return True
    if has_lines and (reader.mode != "prose" or reader.words.in_table or b"|" in upcoming):
        return False
    if reader.zone is Zone.TEXT and _SENTENCE_END.search(before) and upcoming[:1] != b"\n":
        return True
    has_sentences = has_lines or re.search(rb"\w[.!?]\s", upcoming * 2) is not None
    # Pushing in mid-word would only misspell it.
    splits_word = (
        reader.words.joined and not _BORDER.match(upcoming) and upcoming[0] < 0x80 and _BORDER.search(upcoming)
    )
    return (urgent or not has_sentences) and not splits_word


class Exits:
    """Turns a `Push` into an adjustment."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._blanks = self._matching(rb"\s+")
        self._numbers = self._matching(rb" ?[0-9]+")
        self._fences = self._matching(rb"\s*[`~]+\s*|\n+")

    def _matching(self, pattern: bytes) -> Ids:
        matches = re.compile(pattern).fullmatch
        return np.array([token for token, piece in enumerate(self._vocabulary.pieces) if matches(piece)], np.int64)

    def in_text(self, adjustment: Adjustment, push: Push, reader: Reader, ends: frozenset[int] | None) -> None:
        """Lower the loop's next token. Given `ends`, lower all but the tokens that end the fence or the reply."""
        looping = self._continuations(push)
        if ends is None:
            adjustment.shift(looping, np.full(len(looping), -push.strength, np.float32))
            return
        pressure = self._uniform(push.strength)
        pressure[self._fences if reader.closer.startswith("\n") else [end for end in ends if end < len(pressure)]] = 0
        pressure[looping] = 2 * push.strength
        adjustment.pressure = pressure

    def in_json(self, adjustment: Adjustment, push: Push | None, document: Document, *, closes: bool) -> None:
        """Lowering a token only promotes the runner-up, so mask what would break the document, too."""
        moves = self._vocabulary.table(JsonMoves).at(document.state)
        adjustment.legal = moves.legal
        if push is None:
            return
        state, strength = document.state, push.strength
        pressure = self._uniform(0)
        if push.item_depth:
            in_object = state.stack[push.item_depth - 1] == "{"
            item_end = _TO_NEXT_ITEM.match(push.upcoming)
            if item_end and run(state, item_end[0]).comma_depths == [push.item_depth] and (closes or not in_object):
                pressure[:], pressure[moves.closing] = strength, 0
            if state.expects == grammar.NEXT and len(state.stack) == push.item_depth:
                pressure[self._blanks] = strength / 4
            # An object can also be left for a new key.
            pressure[moves.commas.get(len(state.stack) - push.item_depth, [])] = strength / (1 + in_object)
            if state.expects == grammar.KEY_STRING and len(state.stack) == push.item_depth:
                pressure[self._used_keys(document)] = strength
        else:
            if state.in_string:
                pressure[:], pressure[moves.closing] = strength if closes else strength / 2, 0
            pressure[self._continuations(push)] = 1.5 * strength
        adjustment.pressure = pressure

    def _uniform(self, amount: float) -> Amounts:
        return np.full(len(self._vocabulary), amount, np.float32)

    def _continuations(self, push: Push) -> Ids:
        """The tokens that would go on with the loop, or with a twin of it in another case or spacing."""
        upcoming = (push.upcoming * (_LONGEST_TOKEN // len(push.upcoming) + 1))[:_LONGEST_TOKEN]
        if upcoming.isspace():
            return self._blanks
        words = upcoming.lstrip()
        twins = {space + text for text in (words, words.lower(), words.capitalize()) for space in (b"", b" ")}
        tokens = [token for token in self._beginnings({upcoming, *twins}) if self._vocabulary.pieces[token].strip()]
        if not tokens or (upcoming[:1] == b" " and words[:1].isdigit()):
            tokens += self._beginnings({upcoming})
        found = np.unique(np.array(tokens, np.int64))
        return np.union1d(found, self._numbers) if push.numberless and words[:1] == b"0" else found

    def _used_keys(self, document: Document) -> list[int]:
        begun = document.key
        keys = sorted(key for key in document.keys[-1] if key.startswith(begun))[:_KEYS_WATCHED]
        return self._beginnings({key[len(begun) :].encode() + b'":' for key in keys})

    def _beginnings(self, texts: set[bytes]) -> list[int]:
        ids = self._vocabulary.ids
        heads = {text[:size] for text in texts for size in range(1, min(len(text), _LONGEST_TOKEN) + 1)}
        return [ids[head] for head in heads if head in ids]
