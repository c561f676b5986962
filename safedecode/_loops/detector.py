"""Weighs the evidence against the allowances, and says where a loop began."""

from typing import NamedTuple

from safedecode._base.forking import Forkable
from safedecode._loops import cuts
from safedecode._loops.allowance import (
    LONG_SAMPLE,
    TEXT,
    Allowance,
    Repetition,
    accounted_turns,
    allowance_of,
    columns_above,
    staleness_limit,
)
from safedecode._loops.cuts import Border
from safedecode._loops.evidence import BLOCK, BY_CHANCE, Evidence, Staleness
from safedecode._loops.prompt_counts import PromptCounts
from safedecode._loops.rules import LoopRules
from safedecode._loops.wording import phrases, wording
from safedecode._reading import Reader
from safedecode._reading.document import Document

SAMPLE = 400  # bytes at the end of a repetition, which tell what kind of place it is
_NEXT_TURN = 64  # bytes of one turn more, which show that it has begun: a song may end on its first line
_UNWEIGHED = (BY_CHANCE + 2) * BLOCK  # how much of a repetition comes before it is found to be stale
_MARGIN = 1.5  # both the turns and the prompt's account of them are rough counts
_RECHECK = 16  # an excuse holds until the repetition has grown by this part, which keeps honest data cheap


class Loop(NamedTuple):
    start: int  # the offset of the clean place where the needless text begins
    border: Border  # the kind of place at which its turns can be left
    depth: int | None  # of the JSON container whose items repeat; 0 within one value; None outside any document
    period: int  # in bytes, or 0 if it is no exact cycle


def open_document(reader: Reader) -> Document | None:
    document = reader.document
    return document if document and (document.state.stack or document.state.in_string) else None


class Detector(Forkable):
    __slots__ = ("_due", "evidence", "has_answered", "prompt")
    _owned = ("evidence",)

    def __init__(self, prompt: PromptCounts, reader: Reader) -> None:
        self.prompt = prompt
        self.evidence = Evidence()
        self.has_answered = reader.answers > 0
        self._due = 0  # the offset until which the last excuse holds

    def read(self, data: bytes, reader: Reader) -> bool:
        """Read on. Returns whether there is new evidence to `judge`."""
        evidence = self.evidence
        if reader.answers and not self.has_answered:  # an answer may repeat its draft
            self.evidence, self.has_answered, self._due = Evidence(evidence.end + len(data)), True, 0
            return False
        return evidence.extend(data) and evidence.stale_blocks > BY_CHANCE and evidence.read >= self._due

    def judge(self, reader: Reader, rules: LoopRules, *, is_strict: bool = False) -> Loop | None:
        """The loop that the text ends in, if it has outlasted its allowance."""
        if not rules.guards:
            return None
        evidence, patience = self.evidence, _patience(TEXT, rules, is_strict)
        loop, length = None, 0
        if evidence.period and _outlasts(evidence, TEXT, patience):
            loop, length = self._cycle(reader, rules, is_strict), evidence.read - evidence.cycle_start
        for stale, least in ((evidence.recycled, TEXT.recycled), (evidence.reworded, TEXT.reworded)):
            if loop is None and stale.amount > patience * min(least):
                loop = self._stale(stale, reader, rules, is_strict, is_reworded=least is TEXT.reworded)
                length = max(length, stale.length)
        self._due = 0 if loop else evidence.read + min(length // _RECHECK, LONG_SAMPLE)
        return loop

    def _cycle(self, reader: Reader, rules: LoopRules, is_strict: bool) -> Loop | None:
        evidence = self.evidence
        start, period = evidence.cycle_start, evidence.period
        turns, rest = divmod(evidence.read - start, period)
        text = _whole_turn(evidence.between(evidence.read - rest - period, evidence.read - rest))
        turn = Repetition(text, wording(text), period, is_numbered=False)
        place = allowance_of(turn, reader)
        if not _outlasts(evidence, place, _patience(place, rules, is_strict), 1 if turn.said else period / len(text)):
            return None
        accounted = accounted_turns(turn, place, self.prompt)
        if place.is_data:
            above = evidence.between(start - LONG_SAMPLE, start).decode(errors="ignore")
            accounted = max(accounted, columns_above(turn, above))
        if turns <= _MARGIN * accounted or rules.exempts(evidence.text, period):
            return None
        needless = start + period * (accounted if accounted > place.turns else 1)
        if place is TEXT and not accounted:  # even the first turn may be made of earlier sentences
            needless = min(needless, self._last_news(0))
        return self._locate(needless, period, reader, period)

    def _stale(
        self, stale: Staleness, reader: Reader, rules: LoopRules, is_strict: bool, *, is_reworded: bool
    ) -> Loop | None:
        evidence = self.evidence
        text = evidence.between(evidence.read - stale.length, evidence.read).decode(errors="ignore")
        # There have been as many turns as there are tellings of one of its rarer phrases.
        said = evidence.said[-stale.said :] if stale.said else b""
        recent = sorted(phrases(said[-SAMPLE // 2 :]), key=said.count) or [said]
        phrase = recent[len(recent) // 4]
        turns = said.count(phrase) * stale.said / len(said) if said else stale.length / BLOCK
        turn = Repetition(text[-SAMPLE:], phrase, stale.length / turns, is_numbered=is_reworded)
        place = allowance_of(turn, reader)
        # Data may be stale, and cut, and right. One line of prose under ever higher numbers is hardly that.
        may_be_cut = place.is_data and not (is_reworded and reader.mode == "prose")
        patience = _patience(place, rules, is_strict and not may_be_cut)
        if stale.amount <= patience * min(place.reworded if is_reworded else place.recycled):
            return None
        accounted = accounted_turns(turn, place, self.prompt)
        if turns <= _MARGIN * accounted or rules.exempts(evidence.text, SAMPLE):
            return None
        if stale.amount <= patience * staleness_limit(turn, place, text):
            return None
        if self.prompt.is_counted_off(text[-LONG_SAMPLE:], evidence.between(0, LONG_SAMPLE)):
            return None
        earliest = evidence.read - stale.length - _UNWEIGHED
        if accounted > place.turns:
            earliest += int(accounted * turn.size)
        elif not place.is_data:  # the order of its items is what data says, but clauses say the same in any order
            earliest = 0
        needless = self._last_news(earliest)
        return self._locate(needless, min(max(2 * int(turn.size), SAMPLE), stale.length), reader)

    def _last_news(self, earliest: int) -> int:
        origin = self.evidence.start
        return origin + cuts.last_news(self.evidence.text, max(earliest - origin, 0))

    def _locate(self, needless: int, turn_size: int, reader: Reader, period: int = 0) -> Loop:
        """The loop whose first needless byte is at this offset."""
        text, origin = self.evidence.text, self.evidence.start
        at, last_turn = min(max(needless - origin, 0), len(text)), max(len(text) - turn_size, 0)
        depth = None
        if document := open_document(reader):
            commas = [*cuts.commas(text, document.state)]
            depths = [depth for comma, depth in commas if comma >= last_turn]
            depth = min(depths) or None if depths else 0
            if depth:
                at = len(text[:at].rstrip()) - 1
                ends = (comma for comma, level in commas if level == depth and comma >= at)
                return Loop(origin + min(ends, default=len(text)), Border.WORD, depth, period)
            if depth == 0 and document.state.in_string:
                at = max(at, cuts.string_start(text))
        border = cuts.best_border(text, last_turn)
        return Loop(origin + cuts.best_place(text, at, at + turn_size)[0], border, depth, period)


def _patience(place: Allowance, rules: LoopRules, is_strict: bool) -> float:
    return rules.patience * (place.strict if is_strict else 1)


def _outlasts(evidence: Evidence, place: Allowance, patience: float, sign_size: float = 1) -> bool:
    """However short the patience, a cycle has to come round twice. A drawing's length is in signs."""
    rows = max(LONG_SAMPLE / evidence.period, TEXT.turns + 1)  # many turns are for a row, and not for a page
    turns = max(patience * min(place.turns, rows), TEXT.turns)
    allowed = max(turns * evidence.period + patience * _NEXT_TURN, patience * place.length * sign_size)
    return evidence.end - evidence.cycle_start > allowed and evidence.is_in_cycle()


def _whole_turn(turn: bytes) -> str:
    """A turn may begin inside a character, whose first bytes are then at its end."""
    cut = len(turn) - len(turn.lstrip(bytes(range(0x80, 0xC0))))
    return (turn[cut:] + turn[:cut]).decode(errors="replace")
