"""The guard of one reply.

It is patient, because a loop noticed late costs tokens and a right answer cut short costs trust. Once it is sure,
a host that can take tokens back asks for the `rewind_point`, and calls `resume` there. Any other host goes on, and
the guard pushes in place, harder with every byte, until the loop is left. Either way the reply has shown that it
loops, so the guard stays strict: it has less patience, and in running text it pushes against echoes.
"""

import itertools

from safedecode._base.adjustment import Adjustment
from safedecode._base.forking import Forkable
from safedecode._chat import Prompt
from safedecode._loops import echoes, frames
from safedecode._loops.detector import Detector, Loop, open_document
from safedecode._loops.evidence import BLOCK, MEMORY, TEXT_MEMORY
from safedecode._loops.exits import Exits
from safedecode._loops.prompt_counts import PromptCounts
from safedecode._loops.pushes import Episode, Push
from safedecode._loops.rules import GuardRules
from safedecode._reading import Reader, to_pointer
from safedecode._reading.document import Document

_MOST_HELD = 1024  # bytes
_CALM_READ = 2 * BLOCK  # bytes that a calm guard reads at a time, so that most tokens cost it next to nothing


class Guard(Forkable):
    __slots__ = (
        "_detector", "_document_start", "_echoes", "_eos_ids", "_episode", "_is_strict", "_room", "_rules", "_sizes",
        "_tokens", "_unread", "forced", "loops", "pushing",
    )  # fmt: skip
    _owned = ("_detector",)

    def __init__(
        self, rules: GuardRules, prompt: Prompt, eos_ids: frozenset[int], reader: Reader, json_schema: object = None
    ) -> None:
        self._rules = rules
        self._eos_ids = eos_ids
        self._detector = Detector(PromptCounts(prompt, json_schema), reader)
        self._unread: tuple[bytes, ...] = ()
        self._room = _CALM_READ  # in bytes, until it reads them
        self._tokens = 0
        self._sizes = ""  # a character for each of the last tokens, whose code is the token's size in bytes
        self._episode: Episode | None = None
        self._is_strict = False
        self._echoes = 0.0  # how many there have been lately
        self._document_start = -1  # of the last JSON document that looped
        self.loops = 0  # how often it has begun to act
        self.pushing: Push | None = None
        self.forced: tuple[str, ...] = ()  # the JSON pointers of the values that it has ended or altered
        if prompt.is_prefilled and prompt.open_end:
            self._follow(prompt.open_end.encode()[-TEXT_MEMORY:], reader)

    def accept(self, piece: bytes, reader: Reader) -> None:
        self._unread += (piece,)
        self._room -= len(piece) or 1
        if self._room <= 0:
            self._read(reader)

    def push(self, adjustment: Adjustment, reader: Reader) -> None:
        if self.pushing:
            self._rules.vocabulary.table(Exits).apply(adjustment, self.pushing, reader, self._eos_ids)
        if self.forced and (document := self._looped_document(reader)) and not document.flawed:
            self._rules.vocabulary.table(Exits).keep_whole(adjustment, document.state)

    @property
    def held_tokens(self) -> int:
        """How many of the last tokens a stream should hold back: those past the second copy of a cycle."""
        evidence = self._detector.evidence
        if not evidence.period or self._is_strict:
            return 0
        size = min(evidence.end - evidence.cycle_start - 2 * evidence.period, _MOST_HELD)
        sizes = itertools.accumulate(map(ord, reversed(self._sizes)))
        return len(self._unread) + sum(1 for _ in itertools.takewhile(size.__ge__, sizes)) if size > 0 else 0

    def rewind_point(self, reader: Reader, *, out_of_budget: bool, floor: int = 0) -> int | None:
        """How many of the reply's tokens to keep, once the guard is sure that the rest is a loop."""
        kept = self._rewind_point(reader, out_of_budget)
        if kept is None or kept >= floor:
            return kept
        return floor if floor < self._tokens else None

    def _rewind_point(self, reader: Reader, out_of_budget: bool) -> int | None:
        if self._episode and not self._episode.overrun:  # a token later, it may have said something new
            return self._tokens_before(self._episode.loop)
        if not out_of_budget:
            return None
        twin = self.fork()
        twin._read(reader)
        loop = twin._detector.judge(reader, self._rules.modes[reader.mode], is_strict=True)
        # A stale text whose last clause is new has only been cut.
        return twin._tokens_before(loop) if loop and twin._detector.evidence.end - loop.start > 2 * BLOCK else None

    def resume(self, discarded: bytes, reader: Reader) -> None:
        """The reply went on with the loop `discarded`, which has been taken back. Lead it another way."""
        self._read(reader)
        episode = Episode.after_rewind(discarded, reader)
        self._begin(episode)
        self._force(episode, reader)
        self._plan(reader)

    def _read(self, reader: Reader) -> None:
        pieces, self._unread = self._unread, ()
        self._tokens += len(pieces)
        self._sizes = self._sizes[-MEMORY:] + "".join(map(chr, map(len, pieces)))
        self._follow(b"".join(pieces), reader)

    def _follow(self, data: bytes, reader: Reader) -> None:
        detector, episode = self._detector, self._episode
        had_answered, is_due = detector.has_answered, detector.read(data, reader)
        if detector.has_answered != had_answered:
            self._episode, self._is_strict, self.pushing = None, False, None
        elif episode:
            self._episode = episode.after(data, detector.evidence, reader, was_pushed=self.pushing is not None)
            if self._episode is None:
                detector.evidence.forgive()
        elif is_due and (loop := detector.judge(reader, self._rules.modes[reader.mode], is_strict=self._is_strict)):
            self._begin(Episode.in_place(loop, detector.evidence, is_relapse=self._is_strict))
        elif not self._is_strict and frames.may_end_in_frame(detector.evidence.text):
            self._is_strict = self._is_in_frame(reader)
        if self._is_strict:
            self._plan(reader)
        else:
            self._room = _CALM_READ

    def _is_in_frame(self, reader: Reader) -> bool:
        rules, detector = self._rules.modes[reader.mode], self._detector
        if reader.mode != "prose" or reader.part != "content" or not rules.guards or rules.closes_loops:
            return False
        return frames.ends_in_frame(detector.evidence.text, detector.prompt, rules)

    def _begin(self, episode: Episode) -> None:
        self._episode, self._is_strict, self._room = episode, True, 0
        self.loops += 1

    def _plan(self, reader: Reader) -> None:
        rules, text, document = self._rules.modes[reader.mode], self._detector.evidence.text, open_document(reader)
        was_pushing, self.pushing, self._room = self.pushing, None, 0
        if not rules.guards:
            return
        if self._episode:
            self.pushing = self._episode.push(text, reader, closes=rules.closes_loops)
            if self.pushing:
                self._force(self._episode, reader)
        elif not rules.closes_loops and (not document or self._is_forced(reader)):
            self.pushing = echoes.against_echo(text, reader, self._detector.prompt, self._echoes)
            self._echoes = self._echoes * echoes.FADING + bool(self.pushing)
            self.loops += bool(self.pushing and not was_pushing)

    def _force(self, episode: Episode, reader: Reader) -> None:
        if document := open_document(reader):
            depth, self._document_start = episode.loop.depth, document.start
            pointer = to_pointer(document.path[: depth - 1] if depth else document.path)
            self.forced += () if pointer in self.forced else (pointer,)

    def _looped_document(self, reader: Reader) -> Document | None:
        document = open_document(reader)
        return document if document and document.start == self._document_start else None

    def _is_forced(self, reader: Reader) -> bool:
        document = self._looped_document(reader)
        return document is not None and document.pointer in self.forced

    def _tokens_before(self, loop: Loop) -> int | None:
        """The tokens before a loop, or None if that is all of them. A cut never falls inside a character.

        A token across the loop's start is kept, unless it holds the comma that would call for another item.
        """
        evidence, offset = self._detector.evidence, loop.start
        kept, end, best = self._tokens, evidence.end, None
        for size in map(ord, reversed(self._sizes)):
            kept, end = kept - 1, end - size
            if end < evidence.start or (end < offset and not loop.depth):
                break
            if not b"\x80" <= evidence.between(end, end + 1) < b"\xc0":
                best = kept
                if end <= offset:
                    break
        return best
