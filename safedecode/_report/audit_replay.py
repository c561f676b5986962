"""Replays logged replies through the core, with no model and on several processors, to see what a policy would do."""

import bisect
import collections
import itertools
import multiprocessing
import os
import re
import signal
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from safedecode._base import Adjustment
from safedecode._chat import Prompt
from safedecode._core import ReplyDecoder, Rules, Sequence, Task
from safedecode._loops import find_loops
from safedecode._policy import Policy, settle
from safedecode._reading import MODES, Mode, Span
from safedecode._reading.words import is_unspaced
from safedecode._vocabulary import Vocabulary

# `repetition_penalty` scales a score, and a log has none. These are typical of a token that a model chooses.
ASSUMED_LOGIT = 20.0
ASSUMED_LOGPROB = -1.0
_WORD_TAIL = re.compile(r"\w{,40}")
_BEFORE_WORKERS = 100  # replies, which take about as long as workers do to start
_WAITING_PER_WORKER = 16  # enough that one long reply does not idle the others
_rules: Rules  # in a worker


class LogEntry(NamedTuple):
    origin: dict[str, Any]  # its `line`, and its `id` if it has one
    prompt: str
    prompt_tokens: list[int]
    reply: str
    was_rewound: bool  # `batch` rewound a loop, so the reply no longer shows it
    is_truncated: bool = False  # it ended at its token budget


class Lowered(NamedTuple):
    start: int  # in characters of the reply
    end: int
    loss: float  # in logits; a ban counts as the whole assumed score


@dataclass
class Finding:
    """One reply, as the model wrote it. Past `guard_token` it would have gone otherwise."""

    text: str = ""
    tokens: int = 0
    loops: list[Span] = field(default_factory=list)
    wasted_tokens: int = 0  # those in `loops`
    guard_token: int | None = None  # the first that the guard would have pushed against or stopped at
    guard_offset: int | None = None  # the same in characters
    lowered: list[Lowered] = field(default_factory=list)
    # Tokens of each kind: all, those that the policy lowers, and those that transformers' penalty does.
    kinds: Counter[str] = field(default_factory=Counter)
    lowered_kinds: Counter[str] = field(default_factory=Counter)
    repeated_kinds: Counter[str] = field(default_factory=Counter)

    def lowered_words(self) -> Iterator[tuple[str, float]]:
        """Yields each penalised word with the loss at its first token.

        Loops are left out, or their words would be all that shows.
        """
        for start, end, loss in self.lowered:
            if not any(loop.start <= start < loop.end for loop in self.loops):
                yield self.text[start:end].lower(), loss


def replay(rules: Rules, entry: LogEntry) -> Finding:
    vocabulary = rules.vocabulary
    task = Task(eos_ids=frozenset(() if vocabulary.eos_id is None else [vocabulary.eos_id]))
    # With no template to end the prompt's turn, the reply would be read as the rest of its last line or fence.
    prompt = Prompt(vocabulary, entry.prompt_tokens, None if vocabulary.templates else [])
    sequence = Sequence(rules, prompt, task)
    tokens = vocabulary.encode(entry.reply)
    decoder = ReplyDecoder(sequence)
    parts = [decoder.decode(token) for token in tokens]
    offsets = [0, *itertools.accumulate(map(len, parts))]
    found = Finding("".join(parts), len(tokens))
    seen = set(entry.prompt_tokens)
    protected = _always_protected(rules.policy)
    for at, token in enumerate(tokens):
        if found.guard_token is None and _would_act(sequence):
            found.guard_token = at
            found.guard_offset = offsets[at]
            sequence.guard = None  # it would only go on pushing at text that cannot change
        role = sequence.role(token)
        kind = _kind(role, sequence.reader.mode)
        found.kinds[kind] += 1
        if token in seen:
            found.repeated_kinds[kind] += 1
        if role not in protected and (loss := _loss(sequence, token)) > 0:
            found.lowered_kinds[kind] += 1
            start, end = _word_at(found.text, offsets[at], offsets[at + 1], vocabulary.piece(token))
            found.lowered.append(Lowered(start, end, loss))
        seen.add(token)
        sequence.accept(token)
    if entry.is_truncated and found.guard_token is None and sequence.rewind_point(out_of_budget=True) is not None:
        found.guard_token = len(tokens)
        found.guard_offset = offsets[-1]
    found.loops = find_loops(found.text, entry.prompt, truncated=entry.is_truncated)
    found.wasted_tokens = sum(
        bisect.bisect_left(offsets, loop.end) - bisect.bisect_left(offsets, loop.start) for loop in found.loops
    )
    return found


def _always_protected(policy: Policy) -> set[str]:
    """The roles whose loss need not be worked out, which most tokens have."""
    modes = [settle(policy, mode) for mode in MODES]
    if any(options[name] for options in modes for name in ("penalize", "logit_bias", "vary")):
        return set()
    return set.intersection(*(set(options["protect"]) for options in modes))


def _would_act(sequence: Sequence) -> bool:
    return sequence.is_pushed or sequence.rewind_point(out_of_budget=False) is not None


def _kind(role: str, mode: Mode) -> str:
    """A token's role, but the syntax of JSON and of code goes with the rest of their structure."""
    return mode if mode != "prose" and role in ("syntax", "key") else role


def _loss(sequence: Sequence, token: int) -> float:
    adjustment = Adjustment()
    loss = 0.0
    sequence.penalties.adjust(adjustment, sequence.reader)
    if (penalty := adjustment.penalty) and len(found := (penalty.tokens == token).nonzero()[0]):
        scale = penalty.repetition
        slot = found[0]
        scaled = (1 - scale) * ASSUMED_LOGPROB if penalty.logprob else ASSUMED_LOGIT * (1 - 1 / scale)
        loss = min(scaled + penalty.losses.item(slot), penalty.max_loss)
        loss *= 1 if penalty.shares is None else penalty.shares.item(slot)
    for tokens, amounts in adjustment.shifts:
        loss -= float(amounts[tokens == token].sum())
    return ASSUMED_LOGIT if any(token in tokens for tokens in adjustment.bans) else min(loss, ASSUMED_LOGIT)


def _word_at(text: str, start: int, end: int, piece: bytes) -> tuple[int, int]:
    """Where the word lies that a token begins. A character that the token only begins is not in its `start:end`."""
    if piece.strip():
        start = end - len(text[start:end].lstrip())
    end = min(max(end, start + 1), len(text))
    last = text[end - 1 : end]
    tail = _WORD_TAIL.match(text, end) if last.isalpha() and not is_unspaced(last) else None
    return start, tail.end() if tail else end


def replay_all(
    rules: Rules, entries: Iterable[LogEntry], workers: int
) -> Iterator[tuple[LogEntry, Finding | Exception]]:
    """Yields each entry with its finding or its error, in order. It reads only a little ahead."""
    entries = iter(entries)
    for entry in itertools.islice(entries, _BEFORE_WORKERS if workers > 1 else None):
        yield entry, _tried(rules, entry)
    waiting: collections.deque[tuple[LogEntry, Future[Finding | Exception]]] = collections.deque()
    # A fork would copy the locks of the tokenizer's threads. No process starts before the first `submit`.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start, (rules.policy, rules.vocabulary))
    try:
        for entry in entries:
            waiting.append((entry, pool.submit(_replay, entry)))
            if len(waiting) > workers * _WAITING_PER_WORKER:
                first, finding = waiting.popleft()
                yield first, finding.result()
        yield from ((entry, finding.result()) for entry, finding in waiting)
    finally:
        pool.shutdown(cancel_futures=True)


def _start(policy: Policy, vocabulary: Vocabulary) -> None:
    global _rules
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _rules = Rules.of(policy, vocabulary)


def _end_with_parent() -> None:
    """Waits for the parent process to end, and then exits: a parent that is killed cannot end its workers."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _replay(entry: LogEntry) -> Finding | Exception:
    return _tried(_rules, entry)


def _tried(rules: Rules, entry: LogEntry) -> Finding | Exception:
    """Replays an entry, and returns any error instead of raising it: one reply must not cost a run its report."""
    try:
        return replay(rules, entry)
    except Exception as error:
        return error
