"""Finds the `Sequence` of each row from its tokens alone, which makes beams, drafts and rewinds all one case."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from safedecode._base import Ids, Override
from .reply import Reply
from .sequence import Sequence

_ID_BYTES = np.dtype(np.int64).itemsize


@dataclass(slots=True)
class _Row:
    key: bytes  # its tokens, prompt and all; a prefix test on bytes runs at the speed of memory
    sequence: Sequence


class Rows:
    """The first call gives the prompts, from which `start` makes sequences.

    Rows that do not begin with one of them start a new generation, and so do rows that jump ahead over tokens
    of which `ends_turn` is true. Rows that `are_beams` come likeliest first.
    """

    def __init__(
        self,
        start: Callable[[list[int]], Sequence],
        ends_turn: Callable[[list[int]], bool] | None = None,
        *,
        are_beams: bool = False,
    ) -> None:
        self._start = start
        self._ends_turn = ends_turn
        self._are_beams = are_beams
        self.prompts: list[_Row] = []
        self._live: list[_Row] = []
        self._sequences: list[Sequence] = []  # theirs
        # Where the last rewind went. A draft's rewinds never go behind that, so none replays the whole reply.
        self._anchors: list[_Row] = []
        self._overrides: dict[int, dict[int, Override]] = {}  # by the size of a key, and its hash
        self._masked_leaders: list[tuple[bytes, Override]] = []  # the likeliest beam, whenever a mask overruled it

    def follow(self, ids: Ids) -> list[Sequence]:
        # Should this call be interrupted, no half-advanced row is left behind.
        live = self._live
        self._live = []
        keys = [ids.tobytes()] if len(ids) == 1 else [row.tobytes() for row in ids]
        if len(keys) == len(live) and all(map(_is_next, keys, live)):
            for at, row in enumerate(live):
                row.sequence.accept(ids.item(at, -1), self.override_after(row.key) if self._overrides else None)
                row.key = keys[at]
        elif keys != [row.key for row in live]:
            live = self._rematch(keys, live)
            self._sequences = [row.sequence for row in live]
        self._live = live
        return self._sequences

    @property
    def prompt_width(self) -> int:
        return len(self.prompts[0].key) // _ID_BYTES

    def prompt_ids(self) -> Ids:
        return np.array([_tokens(row.key) for row in self.prompts], np.int64)

    def record(self, overrides: list[Override | None]) -> None:
        """One for each row of the last step. It replaces any that a draft's scores gave for the same tokens."""
        if self._are_beams and overrides[0] and overrides[0].masked is not None:
            self._masked_leaders.append((self._live[0].key, overrides[0]))
        for row, override in zip(self._live, overrides, strict=False):
            if override:
                self._overrides.setdefault(len(row.key), {})[hash(row.key)] = override
            elif len(row.key) in self._overrides:
                self._overrides[len(row.key)].pop(hash(row.key), None)

    def override_after(self, key: bytes, size: int | None = None) -> Override | None:
        """At the step that followed the first `size` bytes of a row."""
        known = self._overrides.get(len(key) if size is None else size)
        return known.get(hash(key[:size])) if known else None

    def reply(self, row: list[int]) -> Reply:
        """The reply in a row that `generate` returned. With no end-of-sequence token, the host has the last word."""
        key = np.array(row, np.int64).tobytes()
        prompt = _longest_prefix(key, self.prompts)
        if prompt is None:  # Whisper returns the reply alone
            prompt = self.prompts[0]
            key = self.prompts[0].key + key
        start = prompt.sequence
        tokens = _tokens(key[len(prompt.key) :])
        overrides = {
            start.length + (size - len(prompt.key)) // _ID_BYTES: override
            for size in self._overrides
            if size <= len(key) and (override := self.override_after(key, size))
        }
        end = next((at for at, token in enumerate(tokens) if token in start.task.eos_ids), None)
        for leader, override in self._masked_leaders:
            # A beam that won because a mask sank a likelier one was overruled where they part, unless it met the same.
            at = (_shared_length(key, leader) - len(prompt.key)) // _ID_BYTES
            rival = _tokens(leader[len(prompt.key) :])
            is_spared = all(own.masked != override.masked for step, own in overrides.items() if step >= at)
            if is_spared and at < len(rival) <= (len(tokens) if end is None else end):
                overrides.setdefault(at, Override(rival[at], override.share))
        if end is not None:
            return Reply(start, tokens[:end], "eos", overrides, tokens[end])
        while tokens and tokens[-1] == start.task.pad_id:
            tokens.pop()
        return Reply(start, tokens, "caller", overrides)

    def _extended(self, row: _Row, key: bytes, *, in_place: bool) -> _Row:
        sequence = row.sequence if in_place else row.sequence.fork()
        for at, token in enumerate(_tokens(key[len(row.key) :])):
            sequence.accept(token, self.override_after(key, len(row.key) + at * _ID_BYTES))
        return _Row(key, sequence)

    def _rematch(self, keys: list[bytes], live: list[_Row]) -> list[_Row]:
        parents = [_longest_prefix(key, live) for key in keys]
        if any(self._is_new(key, parent, live) for key, parent in zip(keys, parents, strict=True)):
            self.prompts = []
            self._anchors = []
            self._overrides = {}
            self._masked_leaders = []
            self.prompts = [_Row(key, self._start(_tokens(key))) for key in dict.fromkeys(keys)]
            parents = [None] * len(keys)
        anchors = self._anchors
        self._anchors = []
        rewound = {key: self._rewind(key, anchors) for key, parent in zip(keys, parents, strict=True) if not parent}
        self._anchors = list(rewound.values()) or anchors
        heirs = Counter(id(parent) for parent in parents)
        rows = []
        for key, parent in zip(keys, parents, strict=True):
            heirs[id(parent)] -= 1
            is_last_heir = parent is not None and not heirs[id(parent)]
            rows.append(self._extended(parent or rewound[key], key, in_place=is_last_heir))
        return rows

    def _rewind(self, key: bytes, anchors: list[_Row]) -> _Row:
        base = _longest_prefix(key, [*anchors, *self.prompts])
        assert base is not None, "a row that extends no prompt starts a new generation"
        return base if base.key == key else self._extended(base, key, in_place=False)

    def _is_new(self, key: bytes, parent: _Row | None, live: list[_Row]) -> bool:
        base = parent or _longest_prefix(key, self.prompts)
        if base is None or self._ends_turn is None:
            return base is None
        known = len(base.key) if parent else max([len(base.key), *(_shared_length(key, row.key) for row in live)])
        return len(key) - known > _ID_BYTES and self._ends_turn(_tokens(key[known:]))


def _is_next(key: bytes, row: _Row) -> bool:
    return len(key) == len(row.key) + _ID_BYTES and key.startswith(row.key)


def _longest_prefix(key: bytes, rows: Iterable[_Row]) -> _Row | None:
    return max((row for row in rows if key.startswith(row.key)), key=lambda row: len(row.key), default=None)


def _shared_length(one: bytes, other: bytes) -> int:
    count = min(len(one), len(other)) // _ID_BYTES
    differences = np.flatnonzero(np.frombuffer(one, np.int64, count) != np.frombuffer(other, np.int64, count))
    return _ID_BYTES * int(differences[0] if len(differences) else count)


def _tokens(key: bytes) -> list[int]:
    return list(memoryview(key).cast("q"))
