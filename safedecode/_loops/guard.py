"""The guard of one reply.

It is patient, because a loop noticed late costs tokens and a right answer cut short costs trust. Once it is sure,
a host that can rewind asks for the `rewind_point`, and calls `resume` there. Any other host goes on, and the guard
pushes in place, harder with every byte, until the loop is left. Either way the reply has shown that it loops, so the
guard stays strict: its limits are lower, and in running text it pushes against echoes.
"""

import itertools
import math
import re
from typing import Literal, NamedTuple, Self

from safedecode._base import Adjustment, Forkable
from safedecode._chat import Prompt
from safedecode._reading import Reader, Zone, to_pointer
from safedecode._reading.json_grammar import trace
from . import cuts
from .cuts import SAMPLE, Border, Loop
from .detector import Alert, Detector, ends_in_template
from .exits import LONGEST_TOKEN, Exits, JsonMoves, Push, rest_of_closer
from .limits import LONG_SAMPLE, GuardRules, LazyPrompt, is_data
from .repetition import BLOCK, MEMORY, TEXT_MEMORY, Meter, final_cycle, has_words, normalise

MOST_HELD = 2048  # bytes that a stream holds back: more than any cycle needs to pass its limit
_CALM_READ = 2 * BLOCK  # bytes that a calm guard reads at a time, so that most tokens cost it next to nothing
_TOKENS_TO_FINISH = 128  # tokens, or a quarter of a small budget
_PROBATION = 256  # bytes after a loop in which another is the same trouble
_FIRST_STRENGTH = 12.0  # in logits: about what a model deep in a loop prefers it by
_DOUBLING = 32  # bytes that the loop goes on, for each doubling of the push
_MOST_DOUBLINGS = 9  # finite in float16, so the last legal token is never lost
_HEAD_START = 3 * _DOUBLING  # where a gentle push is known not to do: after a rewind, or with no time left
_STUCK = 8 * _DOUBLING  # a model that is still in its loop this far on has no way out of its own
_ITEM_END = re.compile(rb'[^\s\w"]{0,3}"?[\s\]}]*(?=,)')

# What the guard must leave alone, for a host that could not tell its caller of a change. Reasoning is never spared.
Spared = Literal["nothing", "data", "answer"]


class Episode(NamedTuple):
    """A loop, from when the guard is sure of it until it has been left."""

    loop: Loop
    upcoming: bytes  # its next copy; empty if it has none that is exact
    openings: tuple[bytes, ...]  # how its sentences, lines or items begin
    head_start: int  # in bytes, which count towards the push's strength
    overrun: int = 0  # the bytes for which it has gone on
    waited: int = 0  # the bytes since the last push
    is_rewound: bool = False
    ends_reasoning: bool = False
    repeats_data: bool = False  # or code

    @classmethod
    def in_place(cls, loop: Loop, meter: Meter, head_start: int, *, ends_reasoning: bool) -> Self:
        """The episode for a loop that the text still ends in."""
        text = meter.text
        if loop.period:
            upcoming = text[-loop.period :]
        elif text[-LONGEST_TOKEN:].isspace():
            upcoming = b"\n"
        else:
            upcoming = b""
        sample = text[-max(loop.period + LONGEST_TOKEN, SAMPLE) :][max(loop.start - meter.end, -len(text)) :]
        openings = cuts.openings(sample, loop.border)
        repeated = meter.between(max(loop.start, meter.end - LONG_SAMPLE), meter.end) or sample
        repeats_data = is_data(repeated.decode(errors="ignore"))
        return cls(loop, upcoming, openings, head_start, ends_reasoning=ends_reasoning, repeats_data=repeats_data)

    @classmethod
    def after_rewind(cls, discarded: bytes, reader: Reader) -> Self:
        """The episode for a loop that has been rewound. `discarded` is the text that it had written."""
        sample = discarded[: 2 * SAMPLE]
        depth = None
        if document := reader.open_document:
            # A cut between items falls in the token before their comma.
            depth = next(iter(trace(document.state, sample[:LONGEST_TOKEN])[1]), 0)
        border = cuts.best_border(sample, 0)
        loop = Loop(0, border, depth, SAMPLE)
        repeats_data = is_data(discarded[:LONG_SAMPLE].decode(errors="ignore"))
        return cls(loop, sample, cuts.openings(sample, border), _HEAD_START, is_rewound=True, repeats_data=repeats_data)

    def after(self, piece: bytes, meter: Meter, reader: Reader, *, was_pushed: bool) -> Self | None:
        """The episode a token later, or None if that has left the loop."""
        upcoming = self.upcoming
        depth = self.loop.depth
        document = reader.open_document
        if depth is not None and (document is None or len(document.state.stack) < depth):
            return None
        if upcoming and (upcoming * (len(piece) // len(upcoming) + 1)).startswith(piece):
            used = len(piece) % len(upcoming)
            upcoming = upcoming[used:] + upcoming[:used]
        elif self.overrun > 2 * _STUCK:
            return None  # whatever goes on now is another loop, to be judged anew
        elif not piece.isspace():  # a blank changes nothing
            upcoming = b""
        # A copy that goes otherwise by itself has not been left while it has nothing new, as when a line grows.
        has_left = (self.upcoming and (was_pushed or document)) or not meter.old_blocks
        if has_left and not (upcoming or depth or rest_of_closer(meter.text, reader)[1]):
            return None
        waited = 0 if was_pushed else self.waited + len(piece)
        return self._replace(upcoming=upcoming, overrun=self.overrun + len(piece), waited=waited)

    def push(self, text: bytes, reader: Reader, *, closes: bool) -> Push | None:
        """The push against the next token, or None if the loop cannot be left cleanly at this place."""
        depth = self.loop.depth
        document = reader.open_document
        upcoming = self.upcoming
        progress = self.head_start + self.overrun
        strength = _FIRST_STRENGTH * 2 ** min(progress / _DOUBLING, _MOST_DOUBLINGS)
        if depth:
            item_end = _ITEM_END.match(upcoming)
            return Push(strength, (item_end[0],) if item_end else (), depth=depth)
        if reader.partial or (document and (depth is None or (document.state.in_string and document.state.pending))):
            return None  # whole documents that repeat are left between two of them
        # A string that holds a loop is spoilt already.
        is_spoilt = not self.is_rewound if document else self.ends_reasoning and reader.part == "reasoning"
        closes = closes or is_spoilt or progress > _STUCK
        is_blank = upcoming.isspace()
        here = cuts.border(text, upcoming)
        least = min(self.loop.border, Border.SENTENCE if reader.zone is Zone.TEXT else Border.LINE)
        # Any place will do at a rewind's cut, or where the loop's clean places all lie inside tokens.
        is_due = (self.waited > 2 * self.loop.size or (self.is_rewound and not self.overrun)) and here > Border.NONE
        if not upcoming and here is Border.CHARACTER and least is Border.WORD:
            here = least  # with no copy to go by, any token may end a word
        if not (here >= least or is_due or is_blank or (closes and rest_of_closer(text, reader)[1])):
            return None
        against = (upcoming * LONGEST_TOKEN if len(upcoming) < LONGEST_TOKEN else upcoming)[:LONGEST_TOKEN]
        openings = self.openings if here >= least and not is_blank else ()
        return Push(strength, (against, *openings), closes, written=text[-LONGEST_TOKEN:])


class Guard(Forkable):
    __slots__ = (
        "_bytes_to_read", "_detector", "_document_start", "_echoes", "_episode", "_is_strict", "_last_call",
        "_probation_end", "_relapses", "_rules", "_sizes", "_spared", "_tokens", "_unread", "forced", "loops",
        "pushing",
    )  # fmt: skip
    _owned = ("_detector",)

    def __init__(
        self,
        rules: GuardRules,
        prompt: Prompt,
        reader: Reader,
        min_items: int,
        deadline: int | None,
        spared: Spared = "nothing",
    ) -> None:
        """Starts to guard a reply. `deadline` is the token budget, or None if the host will rewind at the budget."""
        self._rules = rules
        self._spared = spared
        self._detector = Detector(LazyPrompt(prompt, min_items), reader)
        self._last_call = math.inf if deadline is None else deadline - min(_TOKENS_TO_FINISH, deadline // 4)
        self._unread: tuple[bytes, ...] = ()
        self._bytes_to_read = _CALM_READ
        self._tokens = 0
        self._sizes = ""  # a character for each of the last tokens, whose code is the token's size in bytes
        self._episode: Episode | None = None
        self._is_strict = False
        self._probation_end = self._relapses = 0
        self._echoes = 0.0  # how many there have been lately
        self._document_start = -1  # of the last JSON document that looped
        self.loops = 0  # how often it has begun to act
        self.pushing: Push | None = None
        self.forced: tuple[str, ...] = ()  # the JSON pointers of the values that it has ended or altered, latest last
        if prompt.is_prefilled and prompt.open_end:
            self._follow(prompt.open_end.encode()[-TEXT_MEMORY:], reader)

    def accept(self, piece: bytes, reader: Reader) -> None:
        """Takes in a token's bytes. They wait unread until there are enough to be worth measuring."""
        self._unread += (piece,)
        self._bytes_to_read -= len(piece) or 1
        if self._bytes_to_read <= 0:
            self._read(reader)

    def push(self, adjustment: Adjustment, reader: Reader, eos_ids: frozenset[int]) -> None:
        """Adds the planned push to the adjustment, and keeps a JSON document that has been pushed well formed."""
        if self.pushing:
            self._rules.vocabulary.table(Exits).apply(adjustment, self.pushing, reader, eos_ids)
        # Lowering a token only promotes the runner-up, so what would break the document is masked, too.
        document = reader.open_document if self.forced else None
        if document and document.start == self._document_start and not document.flawed:
            adjustment.guard_mask = self._rules.vocabulary.table(JsonMoves).at(document.state).legal

    def is_ending_data(self, reader: Reader) -> bool:
        """Whether it is leading the reply out of a loop of data or code."""
        return self._episode is not None and _is_in_data(reader, self._episode)

    @property
    def held_tokens(self) -> int:
        """How many of the last tokens a stream should hold back: those past the second copy of a verbatim repeat."""
        meter = self._detector.meter
        unread = b"".join(self._unread)
        text = meter.text[-2 * MOST_HELD :] + unread
        period, length = final_cycle(text)
        # Ordinary text has "000" and "...", so anything less than a word has to go on for longer.
        is_repeat = length > 2 * BLOCK or (period > 2 and has_words(text[-period:].decode(errors="ignore")))
        size = length - 2 * period if is_repeat else 0
        if meter.verbatim.score > 3 * BLOCK and text[-4:] in text[:-1]:  # sentences in any order, and nothing new yet
            size = max(size, meter.end + len(unread) - meter.read + meter.verbatim.length)
        sizes = itertools.chain(map(len, reversed(self._unread)), map(ord, reversed(self._sizes)))
        return len([*itertools.takewhile(min(size, MOST_HELD).__gt__, itertools.accumulate(sizes, initial=0))])

    def rewind_point(self, reader: Reader, *, out_of_budget: bool, floor: int = 0) -> int | None:
        """How many of the reply's tokens to keep, and at least `floor`, once the guard is sure of a loop."""
        episode = self._episode
        if episode and not (episode.overrun or episode.is_rewound):  # a token later, it may have said something new
            return self._tokens_before(episode.loop, reader, floor)
        if not out_of_budget:
            return None
        twin = self.fork()
        twin._read(reader)
        loop = twin._detector.judge_at_budget(reader, self._rules.modes[reader.mode])
        return twin._tokens_before(loop, reader, floor) if loop else None

    def resume(self, discarded: bytes, reader: Reader) -> None:
        """Leads the reply another way, after the host has rewound the loop `discarded`."""
        self._read(reader)
        self._episode = Episode.after_rewind(discarded, reader)
        self._is_strict = True
        self.loops += 1
        self._force(self._episode, reader)
        self._plan(reader)

    def _read(self, reader: Reader) -> None:
        """Reads the tokens that have been waiting."""
        pieces = self._unread
        self._unread = ()
        self._tokens += len(pieces)
        self._sizes = self._sizes[-MEMORY:] + "".join(map(chr, map(len, pieces)))
        self._follow(b"".join(pieces), reader)

    def _follow(self, data: bytes, reader: Reader) -> None:
        """Measures more text, and begins, continues or ends an episode. A strict guard then plans its next push."""
        detector = self._detector
        episode = self._episode
        rules = self._rules.modes[reader.mode]
        had_answered = detector.has_answered
        is_late = self._tokens >= self._last_call
        is_due = detector.read(data, reader, is_urgent=is_late)
        meter = detector.meter
        if detector.has_answered != had_answered:
            self._episode = None
            self._is_strict = False
            self.pushing = None
            self._probation_end = 0
        elif episode:
            self._episode = episode.after(data, meter, reader, was_pushed=self.pushing is not None)
            if self._episode is None:
                meter.reset_scores()
                self._probation_end = meter.end + _PROBATION
        elif rules.guards and (is_due or meter.end < self._probation_end):
            self._judge(reader, is_late=is_late)
        if not self._is_strict and reader.mode == "prose" and reader.part == "content" and not rules.closes_loops:
            self._is_strict = rules.guards and ends_in_template(meter.text, detector.prompt, rules)
        self._bytes_to_read = _CALM_READ
        if self._is_strict:
            self._plan(reader)

    def _judge(self, reader: Reader, *, is_late: bool) -> None:
        """Asks the detector for a loop, and begins an episode if there is one that the guard may act on."""
        meter = self._detector.meter
        if meter.end < self._probation_end and not reader.open_document:  # the next value is another matter
            alert = Alert.PROBATION
        elif self._is_strict:
            alert = Alert.STRICT
        elif is_late:
            alert = Alert.NEAR_BUDGET
        else:
            alert = Alert.NORMAL
        loop = self._detector.judge(reader, self._rules.modes[reader.mode], alert)
        if loop is None:
            return
        # A model that only swaps one loop for another is stuck by its second swap.
        relapses = self._relapses + 1 if alert is Alert.PROBATION else 0
        head_start = relapses * (_STUCK - _HEAD_START)
        if is_late:
            head_start = max(head_start, _HEAD_START)
        episode = Episode.in_place(loop, meter, head_start, ends_reasoning=alert > Alert.NORMAL)
        if self._spares(reader, episode):
            self._detector.put_off(SAMPLE)
            return
        self._relapses = relapses
        self._episode = episode
        self._is_strict = True
        self.loops += 1

    def _spares(self, reader: Reader, episode: Episode | None) -> bool:
        """Whether the host has asked the guard to leave this place alone."""
        if self._spared == "nothing" or reader.part == "reasoning":
            return False
        return self._spared == "answer" or _is_in_data(reader, episode)

    def _plan(self, reader: Reader) -> None:
        """Sets `pushing` for the next token: against the episode's loop, or else against an echo."""
        rules = self._rules.modes[reader.mode]
        text = self._detector.meter.text
        document = reader.open_document
        was_pushing = self.pushing
        self.pushing = None
        self._bytes_to_read = 0
        if self._spares(reader, self._episode):
            return
        may_reword = not document or (document.start == self._document_start and document.pointer in self.forced)
        if rules.guards and self._episode:
            self.pushing = self._episode.push(text, reader, closes=rules.closes_loops)
            if self.pushing:
                self._force(self._episode, reader)
        elif rules.guards and may_reword and not rules.closes_loops:
            self.pushing = _against_echo(text, reader, self._detector.prompt, self._echoes)
            self._echoes *= _ECHO_DECAY
            if self.pushing:
                self._echoes += 1
                if not was_pushing:
                    self.loops += 1

    def _force(self, episode: Episode, reader: Reader) -> None:
        """Records in `forced` the pointer of the JSON value that the episode alters, if a document is open."""
        if document := reader.open_document:
            depth = episode.loop.depth
            self._document_start = document.start
            pointer = to_pointer(document.path[: depth - 1] if depth else document.path)
            self.forced = (*(each for each in self.forced if each != pointer), pointer)

    def _tokens_before(self, loop: Loop, reader: Reader, floor: int) -> int | None:
        """The tokens before a loop, or None if that is all of them. A cut never falls inside a character.

        A token across the loop's start is kept, unless it holds the comma that would call for another item.
        """
        meter = self._detector.meter
        sizes = [*map(ord, reversed(self._sizes))][: max(self._tokens - floor, 0)]
        if floor and loop.start < (shown := meter.end - sum(sizes)):
            loop = cuts.cut_from(meter, reader, loop._replace(start=shown), min(loop.border, Border.SENTENCE))
        kept = self._tokens
        end = meter.end
        best = None
        for size in sizes:
            kept = kept - 1
            end = end - size
            if end < meter.start or (end < loop.start and not loop.depth):
                break
            if not b"\x80" <= meter.between(end, end + 1) < b"\xc0":
                best = kept
                if end <= loop.start:
                    break
        return best if loop.start < meter.end or not floor else None


def _is_in_data(reader: Reader, episode: Episode | None) -> bool:
    return reader.mode != "prose" or reader.part == "call" or (episode is not None and episode.repeats_data)


# Left alone, a model that has been led out of a loop changes one word and goes round again. But any text has some
# phrases twice, so the push against an echo is gentle unless the echo is long, or the text is full of them.
_ECHO_STRENGTH = 6.0  # in logits, to which each recent echo adds one
_ECHO_DECAY = 0.97  # of the count of recent echoes, with each token: it spans about two sentences
_ECHO_REACH = 2000  # bytes
_LONG_ECHO = 24  # characters. An echo of this length is pushed twice as hard, and one of twice this length four times
_MOST_ECHOES = 16  # earlier occurrences that are looked at
_PROMPT_ECHOES = 2  # earlier occurrences that a phrase of the prompt may have
_GAP = re.compile(r"[^\w\s]*+\s\W*+|[^\w\s]++\Z")  # between words: a comma or a quote makes no echo new
_last_words = re.compile(r"(?:(?<!\S)(?:\S+ ){2}\S+ ?|\S{12})\Z").search


def _against_echo(text: bytes, reader: Reader, prompt: LazyPrompt, recent_echoes: float) -> Push | None:
    """A push against going on as the last few words went on before."""
    is_running_text = reader.zone is Zone.TEXT and reader.mode != "code" and not reader.words.in_table
    if not is_running_text or reader.part != "content" or reader.partial:
        return None
    written = text[-_ECHO_REACH:].decode(errors="ignore")
    recent = _GAP.sub(" ", written).lower()
    if not (words := _last_words(recent[-2 * _LONG_ECHO :])):
        return None
    sequels = list[str]()
    end = len(recent)
    while len(sequels) < _MOST_ECHOES and (start := recent.rfind(words[0], 0, end - 1)) >= 0:
        end = start + len(words[0])
        sequels.append(recent[end : end + _LONG_ECHO])
    sequels = [sequel for sequel in sequels if _may_change(words[0], sequel, written)]
    doublings = sum(recent[-size:] in recent[:-1] for size in (_LONG_ECHO, 2 * _LONG_ECHO))
    if not sequels or (not doublings and len(sequels) <= _PROMPT_ECHOES and prompt.counts.quotes(normalise(words[0]))):
        return None
    return Push((_ECHO_STRENGTH + recent_echoes) * 2**doublings, tuple(map(str.encode, dict.fromkeys(sequels))))


def _may_change(before: str, after: str, text: str) -> bool:
    """Whether the guard may push against `after`, which once followed `before`.

    A push within a word would misspell it, and one against a number or a name would change a fact.
    """
    letter = after.removeprefix(" ")[:1]
    is_word_start = after[:1] == " " or before[-1].isspace() or letter >= "\u3000"  # from there on, no spaces
    if not (letter.isalpha() and is_word_start):
        return False
    word = after.split()[0]
    capitalised = text.rfind(f" {word.capitalize()}")
    return not (len(word) > 1 and word.islower() and capitalised > 0 and text[capitalised - 1].isalpha())
