"""Replays a stream of logged replies on several processors. The workers need neither torch nor transformers."""

import collections
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor

from safedecode._core.rules import Rules
from safedecode._policy import Policy
from safedecode._report.audit_replay import Finding, LogEntry, replay
from safedecode._vocabulary import Vocabulary

_BEFORE_WORKERS = 100  # replies, which take about as long as workers do to start
_WAITING_PER_WORKER = 16  # enough that one long reply does not idle the others

_rules: Rules  # in a worker


def replay_all(
    rules: Rules, entries: Iterable[LogEntry], workers: int
) -> Iterator[tuple[LogEntry, Finding | Exception]]:
    """In order, and reading only a little ahead."""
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
    """A parent that is killed cannot end its workers."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _replay(entry: LogEntry) -> Finding | Exception:
    return _tried(_rules, entry)


def _tried(rules: Rules, entry: LogEntry) -> Finding | Exception:
    """One reply must not cost a long run its report."""
    try:
        return replay(rules, entry)
    except Exception as error:
        return error
