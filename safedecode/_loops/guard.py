"""The guard of one reply.

It is calm until a cycle outlasts its patience. Then an episode begins: the guard pushes, harder with every byte
that the loop goes on, and stays wary until enough new text has come. While it is wary, the first few words of
any recent passage count as the loop, so the model cannot leave by changing one word and going round again.
"""

import bisect
import re

from safedecode._adjustment import Adjustment
from safedecode._chat import Prompt
from safedecode._forking import Forkable
from safedecode._loops import places, staleness
from safedecode._loops.cycles import Cycle, NumberlessTrace, Trace
from safedecode._loops.episode import Episode, Shape
from safedecode._loops.evidence import Evidence
from safedecode._loops.exits import Exits
from safedecode._loops.judge import Judge
from safedecode._loops.places import Push
from safedecode._loops.rules import GuardRules
from safedecode._loops.staleness import Staleness
from safedecode._reading import Reader, Zone

_SCAN_BYTES = 12
_REPEATED_KEYS = 3
_ECHO_BYTES = 14
_ECHO_REACH = 600
_ENDS_TEXT = re.compile(rb'(?<!\\)"')


class Guard(Forkable):
    _owned = ("_exact", "_numberless", "_stale_text", "_stale_data", "_ends")

    def __init__(self, rules: GuardRules, prompt: Prompt, eos_ids: frozenset[int], reader: Reader) -> None:
        self._rules = rules
        self._eos_ids = eos_ids
        self._evidence = Evidence(prompt)
        self._exact, self._numberless = Trace(), NumberlessTrace()
        self._stale_text, self._stale_data = Staleness(staleness.TEXT), Staleness(staleness.DATA)
        self._tokens = self._scanned = self._repeated_keys = 0
        self._episode: Episode | None = None
        self.loops = 0  # how many episodes there have been
        self.pushing: Push | None = None
        self.forced: tuple[str, ...] = ()  # JSON pointers of the values that the guard ended or altered
        self._ends: list[int] = []  # where each token of the reply ends
        self._is_strict = False
        if prompt.is_prefilled and prompt.open_end:
            self.accept(prompt.open_end.encode(), reader)
            self._ends.clear()

    def rewind_point(self, *, out_of_budget: bool) -> int | None:
        """How many of the reply's tokens to keep, once the guard is sure that the rest is a loop."""
        loop = next((cycle for cycle in self._exact.cycles if cycle.is_loop), None)
        if loop is None or self._is_strict:
            return None
        return bisect.bisect_right(self._ends, loop.start + loop.period)

    def resume(self, discarded: bytes, reader: Reader) -> None:
        """Be strict from here on: the reply went on with `discarded`, which has been taken back."""
        self._is_strict, self._episode = True, Episode(Shape())
        self.loops += 1

    def accept(self, piece: bytes, reader: Reader) -> None:
        exact, numberless = self._exact, self._numberless
        self._tokens += 1
        exact.extend(piece)
        self._ends.append(len(exact.text))
        numberless.extend(piece)
        if len(exact.text) - self._scanned >= _SCAN_BYTES:
            self._scan(reader)
        document = reader.document if reader.mode == "json" else None
        repeated_keys = document.repeated_keys if document else 0
        if exact.cycles or numberless.cycles or self._episode or repeated_keys:
            self._follow(len(piece), repeated_keys, reader)
        self._repeated_keys = repeated_keys

    def push(self, adjustment: Adjustment, reader: Reader) -> None:
        if self._episode is None or not self._rules.modes[reader.mode].guards:
            return
        exits = self._rules.vocabulary.table(Exits)
        if document := places.open_json(reader):
            exits.in_json(adjustment, self.pushing, document)
        elif self.pushing:
            exits.in_text(adjustment, self.pushing, reader, self._eos_ids)

    def _judge(self, reader: Reader) -> Judge:
        return Judge(
            self._rules.modes[reader.mode], self._evidence, reader, self._tokens, bool(self._episode), self.loops
        )

    def _scan(self, reader: Reader) -> None:
        exact, numberless = self._exact, self._numberless
        self._scanned = len(exact.text)
        exact.scan(self._tokens)
        numberless.scan(self._tokens)
        self._check_staleness(self._stale_data, reader)
        if reader.mode == "prose":
            is_running_text = not reader.words.in_table
        else:  # within one string or comment
            is_running_text = reader.zone is Zone.TEXT and not _ENDS_TEXT.search(exact.text[-2 * _SCAN_BYTES :])
        if is_running_text:
            self._check_staleness(self._stale_text, reader)
        else:
            self._stale_text.reset()

    def _check_staleness(self, meter: Staleness, reader: Reader) -> None:
        """Stale text is taken for a loop round the last place that said the same, and one that is overdue."""
        text, window = self._exact.text, meter.gauge.window
        period = meter.check(text, self._rules.modes[reader.mode].patience, in_prose=reader.mode == "prose")
        if not period:
            return
        judge, traces = self._judge(reader), (self._exact, self._numberless)
        is_data = any(judge.indulges(trace, cycle) for trace in traces for cycle in trace.cycles)
        if is_data or judge.excuses(bytes(text[-4 * window :])):
            meter.reset()
        elif not any(cycle.is_loop for trace in traces for cycle in trace.cycles):
            loop = Cycle(len(text) - period - window, period, self._tokens, len(text) - places.URGENT_BYTES, True)
            self._exact.cycles = [*(cycle for cycle in self._exact.cycles if cycle.period != period), loop]

    def _follow(self, added: int, repeated_keys: int, reader: Reader) -> None:
        """Bring the episode and `pushing` up to date."""
        mode, before = self._rules.modes[reader.mode], self._episode
        document = places.open_json(reader)
        repeats_key = repeated_keys > self._repeated_keys and repeated_keys >= _REPEATED_KEYS * mode.patience
        upcoming, numberless, episode = b"", False, None
        if mode.guards and (live := self._live_loop(reader)):
            trace, cycle = live
            upcoming, numberless = trace.upcoming(cycle), trace is self._numberless
            late = min(int(len(trace.text) - cycle.due), places.URGENT_BYTES)
            episode = Episode.in_loop(before, added if before else late, places.shape_of(document, upcoming))
        elif mode.guards and document and repeats_key:
            episode = Episode.in_loop(before, added, Shape(item_depth=document.repeated_depth))
        elif before:
            upcoming, numberless = self._echo(reader), True
            episode = before.after(added, is_echo=bool(upcoming), depth=len(document.state.stack) if document else 0)
        self.loops += bool(episode and not before)
        self._episode, self.pushing = episode, None
        if episode and mode.guards and not (numberless and self._numberless.digits and not document):
            recent = bytes(self._exact.text[-staleness.TEXT.reach :])
            self.pushing = places.plan(episode, upcoming, numberless, recent, reader, closes=mode.closes_loops)

    def _live_loop(self, reader: Reader) -> tuple[Trace, Cycle] | None:
        exact, numberless = self._exact, self._numberless
        if exact.has_due():
            exact.review(lambda cycle: self._judge(reader).exact(exact, cycle))
        if numberless.has_due():
            numberless.review(lambda cycle: self._judge(reader).numbered(numberless, cycle, exact.cycles))
        return next(((trace, cycle) for trace in (exact, numberless) for cycle in trace.cycles if cycle.is_loop), None)

    def _echo(self, reader: Reader) -> bytes:
        """What came after the last few words when they were last said. JSON's structure echoes by nature."""
        if reader.document and reader.zone is not Zone.TEXT:
            return b""
        recent = bytes(self._numberless.text[-_ECHO_REACH:])
        tail = recent[-_ECHO_BYTES:]
        copy = recent.rfind(tail, 0, -1)
        is_echo = copy >= 0 and not (reader.document and b'"' in tail)
        return recent[copy + len(tail) :] if is_echo and not self._judge(reader).excuses(tail) else b""
