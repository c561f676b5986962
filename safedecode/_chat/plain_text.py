"""Keeps a message's text from being tokenised as control tokens.

A web page that spells `<|im_end|>` would otherwise end its turn, and could go on to speak as the user. A template
mixes such text with its own control tokens, and a processor tokenises the whole by itself. So the name is broken
before the template sees it, and the break is taken out of the tokens afterwards:

    message  <|im_end|>
    marked   <|9071824im_end|>
    tokens   <  |  9  0  7  1  8  2  4  im  _end  |  >
    prompt   <  |  im  _end  |  >

The mark is a run of digits, since those pass unchanged through `tojson`, `trim` and any tokenizer's normaliser.
"""

import bisect
import hashlib
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from safedecode._base import SafeDecodeError
from safedecode._vocabulary import Vocabulary
from .chat_format import ChatFormat
from .history import INSTRUCTING
from .messages import with_texts
from .template import Message

_MARK_LENGTH = 12
_OPENING = re.compile(r"\W+(?=\w)|.", re.DOTALL)  # a name is broken after this, where a tokenizer would split it too
_RUNNING_TEXT = ("content", "text")  # the keys of texts that a template may join to the next one


class _ControlNames:
    """Finds the names of some control tokens in a text."""

    def __init__(self, vocabulary: Vocabulary, tokens: frozenset[int], excepted: frozenset[str] = frozenset()) -> None:
        names = (vocabulary.piece(token).decode(errors="replace").strip() for token in tokens)
        self._names = {name for name in names if len(name) > 1} - excepted
        self._beginnings = {name[:size] for name in self._names for size in range(1, len(name))}
        firsts = "".join(sorted({name[0] for name in self._names}))
        self._first = re.compile(f"[{re.escape(firsts)}]" if firsts else "(?!)")

    def breaks(self, text: str, *, may_go_on: bool = False) -> Iterator[int]:
        """A place inside each name. If the text `may_go_on`, also one in the start of a name at its end."""
        end = len(text.rstrip())  # a template may trim it
        for first in self._first.finditer(text):
            start = first.start()
            stop = start + 1
            while stop < end and text[start:stop] in self._beginnings and text[start:stop] not in self._names:
                stop += 1
            found = text[start:stop]
            if found in self._names or (may_go_on and found in self._beginnings):
                opening = _OPENING.match(found)
                assert opening
                yield start + opening.end()

    def count(self, text: str) -> int:
        return sum(1 for _ in self.breaks(text))


class PlainText:
    """Marks the messages of one prompt, and then takes the marks out of its tokens.

    `placeholders` are names that stay control tokens wherever they stand.
    """

    def __init__(self, vocabulary: Vocabulary, placeholders: Collection[str] = ()) -> None:
        self._vocabulary = vocabulary
        self._controls = vocabulary.table(_ControlNames, vocabulary.special, frozenset(placeholders))
        self._turn_controls = vocabulary.table(_ControlNames, ChatFormat.of(vocabulary).turn_controls)
        self._mark = ""
        self.has_marks = False

    def marked(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """Messages in the usual shape, with a mark in each name that must stay text.

        Instructions and a prefill are the caller's own. An earlier reply has markers such as `<think>` by right, but
        never the tokens that divide turns: if it spells one, it is quoting.
        """
        self._mark = _absent_number(repr(messages))
        marked = []
        for number, message in enumerate(messages, 1):
            is_reply = message["role"] == "assistant"
            if message["role"] in INSTRUCTING or (is_reply and number == len(messages)):
                marked.append(dict(message))
            else:
                marked.append(self._with_marks(message, self._turn_controls if is_reply else self._controls))
        return marked

    def is_needed(self, rendered: str) -> bool:
        """Whether the marks in a rendered prompt keep any control token out of it."""
        return self._controls.count(rendered.replace(self._mark, "")) > self._controls.count(rendered)

    def unmarked(self, messages: Iterable[Message]) -> list[dict[str, Any]]:
        return [with_texts(message, lambda text, _: text.replace(self._mark, "")) for message in messages]

    def unmarked_tokens(self, tokens: Sequence[int]) -> list[tuple[int, int]]:
        """The tokens less the marks, each after the position in `tokens` that it comes from."""
        pieces = [self._vocabulary.piece(token) for token in tokens]
        starts = [0, *itertools.accumulate(map(len, pieces))]
        lost: defaultdict[int, set[int]] = defaultdict(set)  # for each position, the offsets of the marks' bytes
        for mark in re.finditer(self._mark.encode(), b"".join(pieces)):
            for offset in range(*mark.span()):
                at = bisect.bisect_right(starts, offset) - 1
                lost[at].add(offset - starts[at])
        if not lost:
            raise SafeDecodeError("a message spells a control token, which this tokenizer cannot take as plain text")
        kept = []
        for at, token in enumerate(tokens):
            if at not in lost:
                kept.append((at, token))
                continue
            rest = bytes(byte for offset, byte in enumerate(pieces[at]) if offset not in lost[at])
            kept += [(at, part) for part in self._vocabulary.spell_bytes(rest) or ()]
        return kept

    def _with_marks(self, message: Message, names: _ControlNames) -> dict[str, Any]:
        def mark(text: str, key: object) -> str:
            places = sorted(set(names.breaks(text, may_go_on=key in _RUNNING_TEXT)))
            self.has_marks |= bool(places)
            borders = itertools.pairwise([0, *places, len(text)])
            return self._mark.join(text[start:end] for start, end in borders)

        return with_texts(message, mark)


def _absent_number(text: str) -> str:
    """Digits that are not in the text. Only the first is a 9, so they cannot overlap with digits beside them."""
    number = ""
    while number in text:
        digest = hashlib.sha256((number + text).encode(errors="replace")).digest()
        number = "9" + "".join(str(byte % 9) for byte in digest[: _MARK_LENGTH - 1])
    return number
