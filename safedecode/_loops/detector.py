"""Weighs a text's repetition against the limits, and says where a loop began."""

import itertools
import math
import re
from difflib import SequenceMatcher
from enum import IntEnum

from safedecode._base import Forkable
from safedecode._policy.checks import Positive, check
from safedecode._reading import Reader, Span
from . import cuts, limits
from .cuts import SAMPLE, Loop
from .limits import FIELD, LONG_SAMPLE, MARGIN, TEXT, LazyPrompt, Limits, LoopRules, Unit
from .repetition import BLOCK, BY_CHANCE, Meter, final_cycle, normalise, phrases

_NEXT_COPY = 64  # bytes of one copy more, which show that it has begun: a song may end on its first line
_UNSCORED = (BY_CHANCE + 2) * BLOCK  # how much of a repetition comes before its score begins to rise
_EDITED = 2  # copies for each that the prompt holds: the old text and the new
_MOSTLY = 0.6  # of the repetition among rows must be verbatim for that to be proof
_BYTES_PER_POINT = 7  # of its limit: the shortest stretch of running text whose score is proof
_PROBATION = 0.15  # the factor on the limits just after a loop
_RECHECK = 16  # a repetition that passes is judged again once it has grown by this part, which keeps data cheap


class Alert(IntEnum):
    """How little the detector lets pass. Each level includes those before it."""

    NORMAL = 0
    NEAR_BUDGET = 1  # there is no time left to see whether near-duplicate text ends
    STRICT = 2  # at the budget, or the reply has looped: less verbatim repetition passes, too
    PROBATION = 3  # a loop was left just now, so rows and signs get no more than prose


class Detector(Forkable):
    __slots__ = ("_due", "has_answered", "meter", "prompt")
    _owned = ("meter",)

    def __init__(self, prompt: LazyPrompt, reader: Reader) -> None:
        self.prompt = prompt
        self.meter = Meter()
        self.has_answered = reader.answers > 0
        self._due = 0  # the offset until which the last judgement holds

    def read(self, data: bytes, reader: Reader, *, is_urgent: bool = False) -> bool:
        """Read on. Returns whether there is something new to `judge`."""
        meter = self.meter
        if reader.answers and not self.has_answered:  # an answer may repeat its draft
            self.meter = Meter(meter.end + len(data))
            self.has_answered = True
            self._due = 0
            return False
        return meter.extend(data) and meter.old_blocks > BY_CHANCE and (is_urgent or meter.read >= self._due)

    def judge(self, reader: Reader, rules: LoopRules, alert: Alert = Alert.NORMAL) -> Loop | None:
        """The loop that the text ends in, if it has outlasted its limit."""
        loop = self._judge_cycle(reader, rules, alert) or self._judge_score(reader, rules, alert, is_verbatim=True)
        return loop or self._judge_score(reader, rules, alert, is_verbatim=False)

    def judge_at_budget(self, reader: Reader, rules: LoopRules) -> Loop | None:
        """The loop that a text cut by the budget ends in, judged strictly.

        A repetitive text whose last clause is new has only been cut, and has none.
        """
        loop = self.judge(reader, rules, Alert.STRICT) if rules.guards else None
        return loop if loop and self.meter.end - loop.start > 2 * BLOCK else None

    def _judge_cycle(self, reader: Reader, rules: LoopRules, alert: Alert) -> Loop | None:
        """The loop, if the text ends in more back-to-back copies than its kind and the prompt allow."""
        meter = self.meter
        period, length = final_cycle(meter.text[-LONG_SAMPLE:]) if alert is Alert.PROBATION else meter.cycle()
        if not period or length <= _longest_cycle(TEXT, period, rules, alert):
            return None
        prompt = self.prompt.counts
        start = meter.end - length
        copies = length // period
        unit = Unit(_from_word(meter.text[-period:]), period, is_verbatim=True, is_cycle=True)
        kind = TEXT if alert is Alert.PROBATION and not unit.text.isspace() else unit.limits()
        sign_size = 1 if normalise(unit.text) else period / len(unit.text)  # a drawing's width is in signs
        above = "" if kind is TEXT else meter.between(start - LONG_SAMPLE, start).decode(errors="ignore")
        accounted = prompt.accounted(unit, kind, max(prompt.copies_of_cycle(unit.text), unit.columns_above(above)))
        if copies <= MARGIN * accounted or rules.exempts(meter.text, period):
            meter.reset_scores()  # they have only counted the same copies
            return self._let_pass(length)
        if length <= _longest_cycle(kind, period, rules, alert, sign_size) * prompt.number_factor(unit, kind, copies):
            return self._let_pass(length)
        redundant = start + period * (accounted if accounted > kind.copies else 1)
        if kind is TEXT and not accounted:  # even the first copy may be made of earlier sentences
            redundant = min(redundant, cuts.last_novel(meter, 0))
        return cuts.locate(meter, reader, redundant, period, period)

    def _judge_score(self, reader: Reader, rules: LoopRules, alert: Alert, *, is_verbatim: bool) -> Loop | None:
        """The loop, if the verbatim or the near-duplicate score is past the limit for this kind of text."""
        meter = self.meter
        is_proof = is_verbatim or alert is Alert.PROBATION
        stretch = meter.verbatim if is_verbatim else meter.near_duplicate
        if is_proof:
            least = _scale(TEXT, rules, alert) * TEXT.score
        else:
            least = rules.patience * (limits.STRICT_NEAR_DUPLICATE if alert else limits.NEAR_DUPLICATE)
        if stretch.score <= least:
            return None
        text = meter.between(meter.read - stretch.length, meter.read).decode(errors="ignore")
        # There are as many copies as one of the rarer phrases has.
        normalised = meter.normalised[-stretch.normalised_length :] if stretch.normalised_length else b""
        recent = sorted(phrases(normalised[-SAMPLE // 2 :]), key=normalised.count)
        share = normalised.count(recent[len(recent) // 4]) / len(normalised) if normalised else 0
        copies = share * stretch.normalised_length or stretch.length / BLOCK
        prompt = self.prompt.counts
        unit = Unit(text[-SAMPLE:], stretch.length / copies, is_verbatim)
        kind = TEXT if alert is Alert.PROBATION else unit.limits()
        factor = prompt.number_factor(unit, kind, copies)
        if not is_proof:
            limit = rules.patience * limits.near_duplicate_limit(text, is_strict=bool(alert), is_counted=factor > 1)
        elif kind is TEXT:  # a few lines of working may recur by chance, but not a page; and code has boilerplate
            is_long = stretch.length > _BYTES_PER_POINT * least or text.isspace()
            boilerplate_factor = 2 if reader.mode == "code" else 1
            limit = factor * least * boilerplate_factor if is_long else math.inf
        else:  # data that has been cut may be right, so it keeps its whole limit
            # The parts of distinct rows recur by chance, as do rows from a few states among more that only look alike.
            rows = re.split(r"\n+|[\]}],", text)
            is_minor = stretch.score < _MOSTLY * meter.near_duplicate.score
            is_chance = len(rows) * FIELD > len(text) and (len(set(rows)) == len(rows) or (is_minor and not alert))
            limit = math.inf if is_chance and kind is limits.DATA else factor * rules.patience * kind.score
        if stretch.score <= limit:
            return self._let_pass(stretch.length)
        accounted = prompt.accounted(unit, kind, _EDITED * max(map(prompt.occurrences, recent[: len(recent) // 2 + 1])))
        if copies <= MARGIN * accounted or rules.exempts(meter.text, SAMPLE):
            return self._let_pass(stretch.length)
        earliest = meter.read - stretch.length - _UNSCORED
        if accounted > kind.copies:
            earliest += int(accounted * unit.size)
        elif kind is TEXT:  # the order of its items is what data says, but clauses say the same in any order
            earliest = 0
        redundant = cuts.last_novel(meter, earliest)
        if alert and meter.old_blocks and not is_verbatim:  # new numbers are kept only as far as leaves room to finish
            redundant = max(min(redundant, meter.end - stretch.length // 2), earliest)
        return cuts.locate(meter, reader, redundant, min(max(2 * int(unit.size), SAMPLE), stretch.length))

    def put_off(self, size: int) -> None:
        """Judges again only after this many more bytes."""
        self._due = self.meter.read + size

    def _let_pass(self, length: int) -> Loop | None:
        """Puts off the next judgement until a repetition of this length has grown. Returns None, for no loop."""
        self.put_off(min(length // _RECHECK, SAMPLE))
        return None


def _scale(kind: Limits, rules: LoopRules, alert: Alert) -> float:
    """The factor on a kind's limits, from the user's patience and the level of alert."""
    return rules.patience * {Alert.STRICT: kind.strict, Alert.PROBATION: _PROBATION}.get(alert, 1)


def _longest_cycle(kind: Limits, period: int, rules: LoopRules, alert: Alert, sign_size: float = 1) -> float:
    """The most bytes that a cycle of this period may have and still pass.

    A row may have many copies and a page only a few. Even the least patience lets two pass.
    """
    scale = _scale(kind, rules, alert)
    copies = max(scale * min(kind.copies, max(LONG_SAMPLE / period, TEXT.copies + 1)), TEXT.copies)
    return max(copies * period + scale * _NEXT_COPY, scale * kind.length * sign_size)


def _from_word(copy: bytes) -> str:
    """Decodes a cycle's copy, rotated to begin between words, or else between characters.

    The copy as it was found may begin anywhere, even inside a character.
    """
    start = re.search(rb"\s", copy) or re.search(rb"[^\x80-\xbf]", copy)
    return (copy[start.start() :] + copy[: start.start()] if start else copy).decode(errors="replace")


def find_loops(text: str, prompt: str = "", *, truncated: bool = False, loop_patience: float = 1) -> list[Span]:
    """Finds the loops in a finished text, and returns a `Span` for each. It needs no model, tokenizer or torch.

    It judges the text as the loop guard would. A span runs from the first redundant copy to the end of the loop, in
    characters. Repetition that `prompt` asks for is no loop. Pass `truncated=True` if the token budget cut the text, so
    that its end is judged strictly. `loop_patience=2` lets twice as much repetition pass.
    """
    for name, value, kind in (("text", text, str), ("prompt", prompt, str), ("truncated", truncated, bool)):
        if not isinstance(value, kind):
            raise TypeError(f"find_loops takes a {kind.__name__} as its {name}, got {type(value).__name__}")
    rules = LoopRules(patience=check(Positive, "loop_patience", loop_patience))
    data = text.encode(errors="replace")
    reader = Reader()
    detector = Detector(LazyPrompt(prompt), reader)
    spans: list[Span] = []  # in bytes
    loop: Loop | None = None

    def extend(loop: Loop, end: int) -> None:
        mode = reader.mode
        start = min(loop.start, end)
        while spans and start <= spans[-1].end + 2 * BLOCK:  # the same loop, going on or come back
            mode = spans[-1].mode
            start = min(start, spans.pop().start)
        spans.append(Span(mode, start, end))

    for at in range(0, len(data), BLOCK):
        reader.feed(data[at : at + BLOCK])
        is_due = detector.read(data[at : at + BLOCK], reader)
        meter = detector.meter
        if loop and not (meter.period == loop.period if loop.period else meter.old_blocks):
            loop = None
            meter.reset_scores()
            continue
        if is_due and not loop:
            loop = detector.judge(reader, rules)
        if loop:
            extend(loop, meter.read)
    goes_on = loop and (not loop.period or detector.meter.cycle()[0])
    if not goes_on:
        loop = detector.judge_at_budget(reader, rules) if truncated else None
    if loop:
        extend(loop, len(data))
    return [Span(s.mode, len(data[: s.start].decode(errors="ignore")), len(data[: s.end].decode())) for s in spans]


# A sentence template ("He was a smart kid. He was a strong kid.") is what a penalty leaves of an exact loop. Each new
# word hides it from the scores, and may be wanted, so it is never rewound. It only makes the guard strict.
_TEMPLATE_USES = 4  # rhetoric goes in threes
_OPENING = 10  # bytes that the sentences begin with alike. In a list, the item comes first
_ALIKE = 0.7  # the share of its characters that one has from the one before
_FULL_STOP = "。".encode()  # as long as a period and the blanks after it
_SENTENCE = re.compile(r"""[^\s.!?。！？][^\n.!?。！？]*+(?:[.!?。！？]+["”]?|\n)""")
_is_running_text = re.compile(r"""["“]?[^\W\d_][^:|=\n]*[^\n]""").fullmatch


def ends_in_template(text: bytes, prompt: LazyPrompt, rules: LoopRules) -> bool:
    """Whether half of the last few sentences fill one template, for no reason that the prompt gives."""
    start = max(text.rfind(b".", -SAMPLE, -2 * _OPENING), text.rfind(_FULL_STOP, -SAMPLE, -2 * _OPENING)) + 3
    if start <= 2 or text.count(text[start : start + _OPENING - 2], -_TEMPLATE_USES * SAMPLE) < _TEMPLATE_USES:
        return False  # a quick test that nearly all text fails
    wanted = max(math.ceil(rules.patience * _TEMPLATE_USES), _TEMPLATE_USES)
    sentences = _SENTENCE.findall(text[-SAMPLE * wanted :].decode(errors="ignore"))[-2 * wanted :]
    running = [*itertools.takewhile(_is_running_text, reversed(sentences))]
    uses = [each for each in running if each.encode().startswith(running[0].encode()[:_OPENING])][:wanted]
    if len({*map(normalise, uses)}) < wanted or any(entry in uses[0].lower().encode() for entry in rules.exempt_texts):
        return False  # copies and counters are left to the scores
    if any(SequenceMatcher(None, a, b, autojunk=False).ratio() < _ALIKE for a, b in itertools.pairwise(uses)):
        return False
    *later, first = (set(normalise(each, " ").split()) for each in uses)
    is_asked = prompt.counts.says_each or max(prompt.counts.count, prompt.counts.items) >= _TEMPLATE_USES
    return not (is_asked or all(map(prompt.counts.quotes, set.union(*later) - first)))
