"""Decides when a cycle has become a loop, by weighing its length against patience and the prompt."""

import math
from typing import NamedTuple

from safedecode._loops import patience
from safedecode._loops.cycles import Cycle, NumberlessTrace, Trace
from safedecode._loops.evidence import Evidence
from safedecode._loops.patience import SENTENCE_BYTES, Numbers, Unit
from safedecode._loops.rules import ModeRules
from safedecode._reading import Reader

_RELAPSE_TURNS = 3  # just after a loop, any cycle this long is the next one
_RELAPSE_BYTES = 16


class Judge(NamedTuple):
    """Each verdict is the cycle again: as a loop, or with the length at which to look at it next."""

    mode: ModeRules
    evidence: Evidence
    reader: Reader
    tokens: int
    is_wary: bool
    loops: int  # how many the reply has had

    def exact(self, trace: Trace, cycle: Cycle) -> Cycle:
        unit, turns = Unit.read(trace.upcoming(cycle), self.reader), trace.turns(cycle)
        if (
            self.reader.document
            and not self.reader.document.state.in_string
            and unit.text.strip() in ("]", "}", "]}", "}]")
        ):
            return _verdict(trace, cycle, 1)  # closing brackets run out by themselves
        left = self._allowed(unit, Numbers.SAME, turns) - turns
        most_tokens = patience.filler_tokens(unit, self.reader) * self.mode.patience
        if left > 0 and most_tokens < math.inf:
            is_drawn_out = self.tokens - cycle.found_at > most_tokens and self._excused(unit, Numbers.SAME) < turns
            left = -1 if is_drawn_out else min(left, 8 / cycle.period)
        return _verdict(trace, cycle, left)

    def numbered(self, trace: NumberlessTrace, cycle: Cycle, exact: list[Cycle]) -> Cycle:
        unit, turns = Unit.read(trace.upcoming(cycle), self.reader), trace.turns(cycle)
        if b"0" not in unit.data:  # the exact trace has it too
            return _verdict(trace, cycle, math.inf)
        varying = self._allowed(unit, Numbers.VARY, turns) - turns
        counting = self._allowed(unit, Numbers.COUNT, turns)
        if turns <= counting:
            left = counting - turns
        elif any(same.due and same.period < 2 * cycle.period + 16 for same in exact):
            left = 1  # numbers that stand still are for `exact` to judge
        else:
            left = math.ceil(counting) + 0.5 - trace.counting_turns(cycle, math.ceil(counting) + 1)
        return _verdict(trace, cycle, min(left, varying))

    def indulges(self, trace: Trace, cycle: Cycle) -> bool:
        """Whether a cycle is granted more than a sentence would be, which makes it data and not stale text."""
        unit = Unit.read(trace.upcoming(cycle), self.reader)
        is_numbered = isinstance(trace, NumberlessTrace) and b"0" in unit.data
        allowed = self._allowed(unit, Numbers.COUNT if is_numbered else Numbers.SAME, math.inf)
        is_long = trace.turns(cycle) * cycle.period > SENTENCE_BYTES / 2
        return is_long and (is_numbered or (allowed / self.mode.patience - 2) * cycle.period > SENTENCE_BYTES)

    def excuses(self, recent: bytes) -> bool:
        """Whether this text may be said again: the prompt holds it, or it is exempt."""
        return self.evidence.holds(recent) or self._is_exempt(Unit.read(recent, self.reader))

    def _allowed(self, unit: Unit, numbers: Numbers, turns: float) -> float:
        document = self.reader.document
        allowed = patience.plain_turns(unit, numbers, len(document.state.stack) if document else 0)
        is_indent = unit.text.isspace() and not unit.is_lines
        is_habit = self.loops > 1 and numbers is Numbers.SAME and not (unit.is_structured or unit.is_filler)
        if (self.is_wary or is_habit) and not is_indent:
            allowed = min(
                allowed, max(_RELAPSE_TURNS * (1 + (numbers is Numbers.VARY)), _RELAPSE_BYTES / len(unit.data))
            )
        allowed *= self.mode.patience
        return allowed if turns <= allowed else max(allowed, self._excused(unit, numbers))

    def _excused(self, unit: Unit, numbers: Numbers) -> float:
        return math.inf if self._is_exempt(unit) else patience.vouched_turns(unit, numbers, self.evidence)

    def _is_exempt(self, unit: Unit) -> bool:
        return bool(self.mode.exempt_texts) and patience.is_exempt(unit, self.mode.exempt_texts)


def _verdict(trace: Trace, cycle: Cycle, turns_left: float) -> Cycle:
    return cycle._replace(due=len(trace.text) + turns_left * cycle.period, is_loop=turns_left < 0)
