"""Guesses a reply's next tokens, so that one pass can verify several.

There are three sources. The guide *predicts* what the schema or the tools call for. Whatever followed the reply's last
bytes before, in the prompt or in the reply, may be *copied*. And a model has its *usual* way to open a document or a
call. How often each kind of guess comes true is counted as the model runs.
"""

import json
import re
from collections import deque
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from safedecode._core import Sequence
from safedecode._core.reply_guide import ReplyGuide

_SHORTEST_MATCH = 2  # bytes
# Most steps of prose have no longer match than this, and where drafts are dear one search settles them.
_SHORT_MATCH = 8
_ODDS_OF_SHORT_MATCH = 0.3
_LONGEST_MATCH = 96
_COPIED_BYTES = 160
_SEARCHED_BYTES = 1 << 18
# The odds of a copied token before any are counted, by the bit length of its match's size.
_FIRST_ODDS_OF_COPY = (0.0, 0.0, 0.1, 0.25, 0.45, 0.65, 0.85, 0.95)
_BEFORE_VALUE = (b'": ', b'": "', b'":"')
_LONGEST_OPENING = 4  # tokens
_REMEMBERED_OPENINGS = 4
_WEIGHT_OF_FIRST_ODDS = 6  # as if they came from this many guesses
_REMEMBERED_GUESSES = 200


class GuessKind(NamedTuple):
    """What the odds of a guess depend on."""

    source: Literal["predicted", "copied", "usual"]
    is_fixed: bool  # the guide leaves the model little choice here
    is_prose: bool
    begins_value: bool  # where the last record's value is a poor guess, however long the match
    match: int  # the bit length of the size of the match, if the token is the one that a copy gives
    is_contested: bool  # the other source guesses another token

    @property
    def first_odds(self) -> float:
        if self.source == "copied":
            return _FIRST_ODDS_OF_COPY[self.match] * (0.2 if self.begins_value else 1)
        if self.source == "usual":
            return 0.92
        return 0.9 if self.is_fixed else 0.75


class Guess(NamedTuple):
    token: int
    kind: GuessKind


class Draft(NamedTuple):
    tokens: list[int]
    odds: list[float]  # for each token, that it and all before it are accepted

    def within(self, width: int) -> "Draft":
        """Returns the part before any token that a model of this width lacks, though its tokenizer has it."""
        count = next((at for at, token in enumerate(self.tokens) if token >= width), len(self.tokens))
        return Draft(self.tokens[:count], self.odds[:count])


class Habits:
    """How often each kind of guess has come true, and how guided replies began. All replies of a model share one."""

    def __init__(self) -> None:
        self.openings: list[list[int]] = []  # the latest first; they hold only brackets, blanks and markers
        self._rates: dict[GuessKind, float] = {}
        self._weights: dict[GuessKind, int] = {}

    def odds(self, guess: Guess) -> float:
        return self._rates.get(guess.kind, guess.kind.first_odds)

    def count(self, guess: Guess, token: int) -> None:
        weight = min(self._weights.get(guess.kind, _WEIGHT_OF_FIRST_ODDS) + 1, _REMEMBERED_GUESSES)
        rate = self.odds(guess)
        self._rates[guess.kind] = rate + ((token == guess.token) - rate) / weight
        self._weights[guess.kind] = weight


class Drafter:
    """Drafts for one reply. It is shown each token that the reply takes."""

    def __init__(self, start: Sequence, prompt: list[int], habits: Habits) -> None:
        self._vocabulary = start.rules.vocabulary
        self._habits = habits
        self._text = bytearray()
        if start.guide:  # in a JSON string, the prompt's text is copied with escapes
            self._text += json.dumps(start.prompt.given, ensure_ascii=False).encode(errors="replace")
        self._text += self._vocabulary.join(prompt)
        self._opening: list[int] | None = [] if start.guide else None  # the reply, for as long as it has no word
        self._prompt_size = len(self._text)
        self._open_guesses: deque[list[Guess]] = deque()  # for each token of the last draft, the likeliest first

    def accept(self, token: int) -> None:
        """Counts the guesses at this token, even those that were not worth verifying."""
        self._text += self._vocabulary.piece(token)
        self._follow_opening(token)
        if not self._open_guesses:
            return
        guesses = self._open_guesses.popleft()
        for guess in guesses:
            self._habits.count(guess, token)
        if guesses[0].token != token:
            self._open_guesses.clear()

    def restart(self, reply: Iterable[int]) -> None:
        """Takes the reply's tokens anew, after a rewind."""
        self._text[self._prompt_size :] = self._vocabulary.join(reply)
        self._open_guesses.clear()

    def draft(self, sequence: Sequence, most: int, least_odds: float) -> Draft:
        """Returns the likeliest next tokens, as long as their odds are at least those given."""
        if sequence.guide is None and least_odds > _ODDS_OF_SHORT_MATCH and not _repeats(self._text, _SHORT_MATCH):
            self._open_guesses.clear()
            return Draft([], [])
        walk = _Walk(sequence, sequence.guide, self._text, self._usual_rests())
        return self._follow(walk, sequence.task.eos_ids, most, least_odds)

    def copy_on(self, sequence: Sequence, most: int, least_odds: float) -> Draft:
        """Returns a draft for text that no mask binds."""
        return self._follow(_Walk(sequence, None, self._text, []), sequence.task.eos_ids, most, least_odds)

    def _follow_opening(self, token: int) -> None:
        if self._opening is None:
            return
        has_word = token not in self._vocabulary.special and re.search(rb"[^\s\[{\"]", self._vocabulary.piece(token))
        if has_word or len(self._opening) == _LONGEST_OPENING:
            self._habits.openings = [self._opening, *self._habits.openings][:_REMEMBERED_OPENINGS]
            self._opening = None
        else:
            self._opening.append(token)

    def _usual_rests(self) -> list[list[int]]:
        """Returns how earlier replies went on from the opening that this one has so far, the latest first."""
        if self._opening is None:
            return []
        size = len(self._opening)
        return [each[size:] for each in self._habits.openings if each[:size] == self._opening]

    def _follow(self, walk: "_Walk", eos_ids: frozenset[int], most: int, least_odds: float) -> Draft:
        self._open_guesses.clear()
        draft = Draft([], [])
        size = len(self._text)
        odds = 1.0
        try:
            while len(draft.tokens) < most and (guesses := walk.guesses()):
                guesses.sort(key=self._habits.odds, reverse=True)
                self._open_guesses.append(guesses)
                best = guesses[0]
                odds *= self._habits.odds(best)
                # Nothing follows the reply's end, so it needs no pass.
                if odds < least_odds or best.token in eos_ids:
                    break
                draft.tokens.append(best.token)
                draft.odds.append(odds)
                walk.take(best.token)
        finally:
            del self._text[size:]
        return draft


class _Walk:
    """A reply as it would be after some drafted tokens. It adds their bytes to `text`."""

    def __init__(self, sequence: Sequence, guide: ReplyGuide | None, text: bytearray, usual: list[list[int]]) -> None:
        self._usual = usual
        self._vocabulary = sequence.rules.vocabulary
        self._text = text
        self._reader = sequence.reader
        self._guide = guide
        self._is_forked = False
        self._predicted: list[int] = []
        self._copied: list[int] = []
        self._match_size = 0

    def guesses(self) -> list[Guess]:
        """Returns each source's guess at the next token, if the guide allows it."""
        if not self._copied:
            self._find_copy()
        if self._guide and not self._predicted:
            self._predicted = self._spell(self._guide.predicted()) or self._only_token()
        predicted = self._first_allowed([self._predicted])
        copied = self._first_allowed([self._copied])
        usual = self._first_allowed(self._usual)
        tokens = {predicted, copied, usual} - {None}
        is_fixed = self._guide is not None and self._guide.fixed
        is_prose = self._reader.mode == "prose"
        match = min(self._match_size, _LONGEST_MATCH).bit_length()
        kind = GuessKind(
            source="copied",
            is_fixed=is_fixed,
            is_prose=is_prose,
            begins_value=not is_prose and self._text.endswith(_BEFORE_VALUE),
            match=match,
            is_contested=len(tokens) > 1,
        )
        guesses = []
        if usual is not None:
            guesses.append(Guess(usual, kind._replace(source="usual", match=0)))
        if predicted is not None:
            agreement = match if copied == predicted else 0
            guesses.append(Guess(predicted, kind._replace(source="predicted", match=agreement)))
        if copied is not None and copied != predicted:
            guesses.append(Guess(copied, kind))
        return guesses

    def take(self, token: int) -> None:
        piece = self._vocabulary.piece(token)
        self._text += piece
        self._match_size += len(piece)
        self._predicted = _after(self._predicted, token)
        self._copied = _after(self._copied, token)
        self._usual = [rest[1:] for rest in self._usual if rest[:1] == [token]]
        if self._guide is None:
            return
        if not self._is_forked:
            self._reader = self._reader.fork()
            self._guide = self._guide.fork()
            self._is_forked = True
        self._reader.feed(piece, token)
        self._guide.accept(token, self._reader)

    def _find_copy(self) -> None:
        self._match_size, end = _longest_repeated_suffix(self._text)
        if self._match_size:
            following = bytes(self._text[end : end + _COPIED_BYTES])
            self._copied = self._spell(following)
            if len(following) == _COPIED_BYTES:
                del self._copied[-2:]  # the cut may have split a word

    def _spell(self, text: bytes) -> list[int]:
        if not text:
            return []
        return self._vocabulary.spell(text.decode(errors="ignore")) or []

    def _first_allowed(self, guesses: list[list[int]]) -> int | None:
        """Returns the first token of the first guess that the guide allows."""
        firsts = [tokens[0] for tokens in guesses if tokens]
        mask = self._guide.allowed() if self._guide and firsts else None
        return next((token for token in firsts if mask is None or mask[token]), None)

    def _only_token(self) -> list[int]:
        """Returns the token that the guide allows, if there is just one, as for the dash in a date."""
        mask = self._guide.allowed() if self._guide else None
        if mask is None or np.count_nonzero(mask) != 1:
            return []
        return [int(mask.argmax())]


def _after(tokens: list[int], taken: int) -> list[int]:
    """Returns the rest of a guess if it began with the token that was taken, and otherwise nothing."""
    return tokens[1:] if tokens[:1] == [taken] else []


def _repeats(text: bytearray, size: int) -> bool:
    return _earlier_place(text, size) >= 0


def _earlier_place(text: bytearray, size: int) -> int:
    """Returns where the text's last bytes last began before, or -1."""
    return text.rfind(text[-size:], max(len(text) - _SEARCHED_BYTES, 0), len(text) - 1)


def _longest_repeated_suffix(text: bytearray) -> tuple[int, int]:
    """Returns the size of the longest end of the text that occurs earlier too, and where it last ended. Or zeros."""
    best = (0, 0)
    low = _SHORTEST_MATCH
    high = min(_LONGEST_MATCH, len(text) - 1)
    while low <= high:
        size = (low + high) // 2
        at = _earlier_place(text, size)
        if at < 0:
            high = size - 1
        else:
            best = (size, at + size)
            low = size + 1
    return best
