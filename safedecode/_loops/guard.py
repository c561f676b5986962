"""The guard of one reply. A cycle becomes a loop when it outlasts its patience; then the pressure grows."""

import math
import re
from typing import NamedTuple

from safedecode._adjustment import Adjustment
from safedecode._forking import Forkable
from safedecode._loops import exits, patience, staleness
from safedecode._loops.cycles import Cycle, NumberlessTrace, Trace
from safedecode._loops.evidence import Evidence
from safedecode._loops.exits import Exits, Push
from safedecode._loops.patience import Numbers, Unit
from safedecode._loops.staleness import Staleness
from safedecode._penalties.rules import Rules
from safedecode._prompt import Prompt
from safedecode._reading import Reader, Zone
from safedecode._reading.document import Document

_SCAN_BYTES = 12
_FIRST_STRENGTH = 8.0  # in logits
_DOUBLING_BYTES = 32
_MAX_STRENGTH = 1e4  # finite in float16, so the last legal token is never lost
_URGENT_BYTES = 8  # past its patience by this much, prose is pushed in mid-sentence too
_WARY_BYTES = 120  # of new text after a loop, in which a near-copy of it is pushed at once
_ECHO_BYTES = 12
_REPEATED_KEYS = 3
_DIGITS = re.compile(rb"[0-9]+")


class _Loop(NamedTuple):
    text: bytes  # its last turns, with "0" for each number
    overrun: int  # bytes written in it, or in its echoes, past the guard's patience
    last_seen: int  # the length of the reply when it was last live
    item_depth: int


class Guard(Forkable):
    _owned = ("_exact", "_numberless", "_staleness")

    def __init__(self, rules: Rules, prompt: Prompt, eos_ids: frozenset[int], reader: Reader) -> None:
        self._rules = rules
        self._eos_ids = eos_ids
        self._evidence = Evidence(prompt)
        self._exact, self._numberless, self._staleness = Trace(), NumberlessTrace(), Staleness()
        self._tokens = self._scanned = self._repeated_keys = 0
        self._loop: _Loop | None = None
        self.loops = 0  # how many there have been
        self.pushing: Push | None = None
        if prompt.is_prefilled and prompt.open_end:
            self.accept(prompt.open_end.encode(), reader)

    def accept(self, piece: bytes, reader: Reader) -> None:
        exact, numberless = self._exact, self._numberless
        self._tokens += 1
        exact.extend(piece)
        numberless.extend(piece)
        if len(exact.text) - self._scanned >= _SCAN_BYTES:
            self._scan(reader)
        repeated_keys = reader.document.repeated_keys if reader.mode == "json" and reader.document else 0
        if exact.cycles or numberless.cycles or self._loop or repeated_keys:
            self._follow(len(piece), repeated_keys, reader)
        self._repeated_keys = repeated_keys

    def push(self, adjustment: Adjustment, reader: Reader) -> None:
        mode = self._rules.modes[reader.mode]
        if self._loop is None or not mode.guards:
            return
        vocabulary_exits = self._rules.vocabulary.table(Exits)
        if document := _open_json(reader):
            vocabulary_exits.in_json(adjustment, self.pushing, document, closes=mode.closes_loops)
        elif self.pushing:
            vocabulary_exits.in_text(adjustment, self.pushing, reader, self._eos_ids if mode.closes_loops else None)

    def _scan(self, reader: Reader) -> None:
        exact = self._exact
        self._scanned = len(exact.text)
        exact.scan(self._tokens)
        self._numberless.scan(self._tokens)
        if any(len(trace.text) - cycle.start > 128 for trace in (exact, self._numberless) for cycle in trace.cycles):
            self._staleness.reset()  # a long cycle is judged as a cycle
            return
        gauge = staleness.TEXT if reader.zone is Zone.TEXT and not reader.words.in_table else staleness.DATA
        mode = self._rules.modes[reader.mode]
        if distance := self._staleness.check(exact.text, gauge, mode.patience):
            recent = bytes(exact.text[-4 * gauge.window :])
            if not self._evidence.holds(recent) and not self._is_exempt(Unit.read(recent, reader), reader):
                end = len(exact.text)
                exact.cycles = [*exact.cycles, Cycle(end - distance - gauge.window, distance, self._tokens, end, True)]

    def _follow(self, added: int, repeated_keys: int, reader: Reader) -> None:
        """Bring `_loop` and `pushing` up to date."""
        mode, document, end = self._rules.modes[reader.mode], _open_json(reader), len(self._exact.text)
        loop, upcoming, numberless = self._loop, b"", False
        if loop and (end - loop.last_seen > _WARY_BYTES or _has_closed(loop, document)):
            loop = None
        if mode.guards and (live := self._live_loop(reader)):
            trace, cycle = live
            upcoming, numberless = trace.upcoming(cycle), trace is self._numberless
            overrun = loop.overrun + added if loop else max(min(len(trace.text) - int(cycle.due), added), 0)
            loop = _Loop(_DIGITS.sub(b"0", upcoming) * 2, overrun, end, exits.item_depth(document, upcoming))
        elif document and repeated_keys > self._repeated_keys and repeated_keys >= _REPEATED_KEYS * mode.patience:
            overrun = loop.overrun + _DOUBLING_BYTES if loop else 0
            loop = _Loop(b"", overrun, end, min(document.repeated_depth, len(document.state.stack)))
        elif loop and (upcoming := self._echo(loop)):
            loop, numberless = loop._replace(overrun=loop.overrun + added, last_seen=end), True
        self.loops += bool(loop and not self._loop)
        self._loop = loop
        self.pushing = self._plan(loop, upcoming, numberless, reader) if loop and mode.guards else None

    def _plan(self, loop: _Loop, upcoming: bytes, numberless: bool, reader: Reader) -> Push | None:
        strength = min(_FIRST_STRENGTH * 2 ** min(loop.overrun / _DOUBLING_BYTES, 16), _MAX_STRENGTH)
        if loop.item_depth:
            return Push(upcoming, strength, numberless, loop.item_depth)
        if not upcoming or (numberless and self._numberless.digits):
            return None
        document = _open_json(reader)
        if document and (
            document.state.pending and document.state.in_string or exits.run(document.state, upcoming).state is None
        ):
            return None  # in an escape, or in one of many documents, which are left between two of them
        before = bytes(self._exact.text[-64:])
        if exits.is_exit(reader, before, upcoming, urgent=loop.overrun >= _URGENT_BYTES):
            return Push(upcoming, strength, numberless)
        return None

    def _echo(self, loop: _Loop) -> bytes:
        """What would follow, if the text is on the track of the loop that it has just left."""
        tail = bytes(self._numberless.text[-_ECHO_BYTES:])
        turns = loop.text * (_ECHO_BYTES // max(len(loop.text), 1) + 2)
        at = turns.find(tail)
        return turns[at + len(tail) :][: len(loop.text) // 2] if at >= 0 else b""

    def _live_loop(self, reader: Reader) -> tuple[Trace, Cycle] | None:
        for trace in (self._exact, self._numberless):
            end = len(trace.text)
            if any(cycle.due < end and not cycle.is_loop for cycle in trace.cycles):
                trace.cycles = [
                    self._judge(trace, cycle, reader) if cycle.due < end else cycle for cycle in trace.cycles
                ]
            for cycle in trace.cycles:
                if cycle.is_loop:
                    return trace, cycle
        return None

    def _judge(self, trace: Trace, cycle: Cycle, reader: Reader) -> Cycle:
        """The cycle as a loop, or with the length at which to look at it again."""
        if cycle.is_loop:
            return cycle
        unit, end = Unit.read(trace.upcoming(cycle), reader), len(trace.text)
        if trace is self._exact:
            turns = (end - cycle.start) / cycle.period
            left = self._allowed_turns(unit, Numbers.SAME, turns, reader) - turns
            if left > 0 and (most := patience.filler_tokens(unit) * self._rules.modes[reader.mode].patience) < math.inf:
                excused = max(patience.vouched_turns(unit, Numbers.SAME, self._evidence) - turns, 0) or left == math.inf
                left = min(left, 8 / cycle.period) if excused or self._tokens - cycle.found_at <= most else -1
        else:
            left = self._numbered_turns_left(unit, cycle, reader)
        return cycle._replace(due=end + left * cycle.period, is_loop=left < 0)

    def _numbered_turns_left(self, unit: Unit, cycle: Cycle, reader: Reader) -> float:
        trace = self._numberless
        if b"0" not in unit.data:
            return math.inf  # the exact trace has it too
        turns = (len(trace.text) - cycle.start) / cycle.period
        left = self._allowed_turns(unit, Numbers.VARY, turns, reader) - turns
        counting = self._allowed_turns(unit, Numbers.COUNT, turns, reader)
        if turns <= counting:
            return min(left, counting - turns)
        if any(exact.period < 2 * cycle.period + 16 and exact.due > 0 for exact in self._exact.cycles):
            return min(left, 1)  # numbers that stand still are the exact trace's to judge
        return min(left, math.ceil(counting) - trace.counting_turns(cycle, math.ceil(counting) + 1) + 0.5)

    def _allowed_turns(self, unit: Unit, numbers: Numbers, turns: float, reader: Reader) -> float:
        depth = len(reader.document.state.stack) if reader.document else 0
        allowed = patience.plain_turns(unit, numbers, depth) * self._rules.modes[reader.mode].patience
        if turns <= allowed:
            return allowed
        if self._is_exempt(unit, reader):
            return math.inf
        return max(allowed, patience.vouched_turns(unit, numbers, self._evidence))

    def _is_exempt(self, unit: Unit, reader: Reader) -> bool:
        texts = self._rules.modes[reader.mode].exempt_texts
        return bool(texts) and patience.is_exempt(unit, texts)


def _open_json(reader: Reader) -> Document | None:
    document = reader.document
    return document if document and document.state.stack and (document.settled or document.expected) else None


def _has_closed(loop: _Loop, document: Document | None) -> bool:
    return loop.item_depth > (len(document.state.stack) if document else 0)
