"""Decodes the replies of all of a model's callers, in whichever threads, as one batch.

There is no thread of its own: whichever caller finds the model idle takes the next step, for everyone. Replies run in
the order of their arrival. One that does not fit in the cache lets later ones that do fit go first, but takes their
place as soon as the earlier ones have made room, so neither the small nor the large wait for ever.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from safedecode._base import EngineError, SafeDecodeError
from safedecode._chat import Prompt
from safedecode._core import Job, Reply
from safedecode._vocabulary import Vocabulary
from .cache import Query, SlotCache, shared_length
from .costs import PassCosts
from .decoding import Decoding
from .drafts import Draft, Habits
from .engine import Engine
from .settings import LoopSettings
from .starting import start_decodings

_LONGEST_DRAFT = 31
_LEAST_ODDS = 0.03  # even where a token costs the engine nothing, drafting it costs Python something
_WORTH_WAITING_FOR = 16  # tokens of a prompt that another reply is about to evaluate


@dataclass
class Experience:
    """What has been learnt of drafts on one model. It bears on speed alone, so it may outlive any cache."""

    costs: PassCosts = field(default_factory=PassCosts)
    habits: Habits = field(default_factory=Habits)


class Scheduler:
    def __init__(self, engine: Engine, experience: Experience) -> None:
        self.engine = engine
        self.cache = SlotCache(engine)
        self._experience = experience
        self._queue: list[Decoding] = []  # in the order of their arrival
        self._idle = threading.Condition()
        self._is_stepping = False

    def decode(
        self, jobs: list[Job], vocabulary: Vocabulary, settings: LoopSettings, after_token: Callable[[], None] | None
    ) -> list[Reply]:
        """Answers the jobs. `after_token` runs after each pass, in the caller's thread."""
        own = start_decodings(jobs, vocabulary, settings, self.engine.sampler, self._experience.habits)
        for decoding in own:
            self._prepare(decoding)
        with self._idle:
            self._queue += own
        try:
            while not all(decoding.is_over for decoding in own):
                self._step_or_wait()
                for decoding in own:
                    if decoding.error:
                        raise decoding.error
                if after_token:
                    after_token()
        finally:
            for decoding in own:
                decoding.is_over = True
        return [decoding.reply for decoding in own]

    def _prepare(self, decoding: Decoding) -> None:
        job = decoding.job
        if (highest := max(job.tokens + (job.script or []))) >= self.engine.width:
            raise SafeDecodeError(f"the prompt or the reply holds token {highest}, for which this model has no score")
        if self.engine.memory != "full":
            decoding.landmarks = _landmarks(decoding.reply.start.prompt, len(job.tokens))

    def _step_or_wait(self) -> None:
        with self._idle:
            if self._is_stepping:
                self._idle.wait()
                return
            self._queue = [each for each in self._queue if not (each.is_over or each.error)]
            queue = [*self._queue]
            self._is_stepping = True
        try:
            self._step(queue)
        finally:
            with self._idle:
                self._is_stepping = False
                self._idle.notify_all()

    def _step(self, queue: list[Decoding]) -> None:
        """Runs one pass, and hands each reply its logits."""
        try:
            running = self._place(self._admit(queue))
            queries = self._queries(running)
            chunks = self.cache.plan(queries)
            if not chunks:
                return
            began = time.perf_counter()
            logits = self.cache.evaluate(chunks, queries)
        except Exception as error:
            self._fail(queue, error)
            return
        except BaseException:  # Ctrl-C is for this thread; the others evaluate their rows again
            self.cache.clear()
            raise
        size = sum(len(chunk.tokens) for chunk in chunks)
        self._experience.costs.note_pass(size, time.perf_counter() - began)
        new_tokens = 0
        for slot, rows in logits.items():
            tokens = queries[slot].tokens
            with _faults_go_to(running[slot]):
                new_tokens += running[slot].step(rows, tokens[len(tokens) - len(rows) + 1 :])
        if new_tokens and all(chunk.outputs == len(chunk.tokens) for chunk in chunks):
            self._experience.costs.note_yield(size, new_tokens)
        if all(decoding.is_over for decoding in queue):  # a large batch must not leave all of its memory taken
            self.cache.make_room({chunks[-1].slot: self.cache.length(chunks[-1].slot)})

    def _fail(self, queue: list[Decoding], error: Exception) -> None:
        """Fails the replies of a pass. Those that were still waiting go on."""
        self.cache.clear()
        placed = [decoding for decoding in queue if decoding.slot is not None]
        for decoding in placed or queue:
            decoding.error = error

    def _admit(self, queue: list[Decoding]) -> list[Decoding]:
        """Returns the earliest replies, as many as have a slot and cache. The others may lose what was cached."""
        admitted: list[Decoding] = []
        tokens_left = self.engine.capacity
        for decoding in queue:
            length = len(decoding.row)
            if len(admitted) < self.engine.slots and (length <= tokens_left or not admitted):
                admitted.append(decoding)
                tokens_left -= length
            else:
                decoding.slot = None
                decoding.end_if_late()
        return admitted

    def _place(self, admitted: list[Decoding]) -> dict[int, Decoding]:
        """Gives slots to the replies that have none, and returns all that have one."""
        running = {decoding.slot: decoding for decoding in admitted if decoding.slot is not None}
        for decoding in admitted:
            if decoding.slot is not None:
                continue
            reusable = decoding.row[:-1]
            known = self.cache.longest_match(reusable)
            if self._awaits_another(reusable, known, running):
                continue
            decoding.slot = self.cache.claim(reusable, running)
            running[decoding.slot] = decoding
            cached = self.cache.length(decoding.slot)
            if known - cached >= _WORTH_WAITING_FOR:  # rows part here, and so may the next one
                decoding.landmarks.add(known)
            # A reply that had to give up its slot may find its own work there.
            decoding.evaluated_from = min(cached, decoding.evaluated_from)
        return running

    def _awaits_another(self, tokens: list[int], known: int, running: dict[int, Decoding]) -> bool:
        """Whether a running reply has yet to evaluate a start that these tokens share, which can then be copied."""
        for slot, other in running.items():
            shared = shared_length(tokens, other.job.tokens)
            is_promised = shared in other.landmarks and shared > self.cache.length(slot)
            if shared - known >= _WORTH_WAITING_FOR or (is_promised and shared > known):
                other.landmarks.add(shared)
                return True
        return False

    def _queries(self, running: dict[int, Decoding]) -> dict[int, Query]:
        """Returns each reply's row, with as much of a draft as is worth its cost."""
        rows = {slot: decoding.row for slot, decoding in running.items()}
        for slot, row in rows.items():
            self.cache.keep(slot, row[:-1])
        pending = {slot: len(row) - self.cache.length(slot) for slot, row in rows.items()}
        size = sum(pending.values())
        room = min(self.engine.pass_size - size, self.engine.capacity - sum(map(len, rows.values())))
        drafts = self._drafts(running, pending, most=min(room // max(len(rows), 1), _LONGEST_DRAFT))
        # After a miss, a recurrent model evaluates the draft's accepted tokens again.
        weight = 2 if self.engine.memory == "recurrent" else 1
        lengths = [0] * len(drafts)
        if any(draft.tokens for draft in drafts):
            lengths = self._experience.costs.draft_lengths(size, [draft.odds for draft in drafts], weight=weight)
        return {
            slot: Query(rows[slot] + draft.tokens[:length], 1 + length, running[slot].landmarks)
            for slot, draft, length in zip(running, drafts, lengths, strict=True)
        }

    def _drafts(self, running: dict[int, Decoding], pending: dict[int, int], most: int) -> list[Draft]:
        drafts = {slot: Draft([], []) for slot in running}
        if most > 0 and running:
            least_odds = max(self._experience.costs.least_odds(sum(pending.values()), most), _LEAST_ODDS)
            for slot, decoding in running.items():
                # A miss would send a recurrent model back over all that is pending.
                if pending[slot] == 1 or self.engine.memory != "recurrent":
                    with _faults_go_to(decoding):
                        drafts[slot] = decoding.draft(most, least_odds).within(self.engine.width)
        return list(drafts.values())


@contextlib.contextmanager
def _faults_go_to(decoding: Decoding) -> Iterator[None]:
    """Raises a reply's fault to its own caller, and to no other."""
    try:
        yield
    except Exception as error:
        decoding.error = error  # it is not over, or its caller might return without looking
    except BaseException:  # Ctrl-C is for this thread, but leaves the reply halfway through a token
        decoding.error = EngineError("another caller was interrupted while it decoded this reply")
        raise


def _landmarks(prompt: Prompt, length: int) -> set[int]:
    """Returns where the last question begins, and where it ends: the next turn may render the rest in another way."""
    question: tuple[int, ...] = ()
    end = 0
    for is_reply, header, text in prompt.turn_tokens():
        start = end + len(header)
        end = start + len(text)
        if not is_reply:
            question = (start, end)
    return {min(border, length - 1) for border in question if border >= _WORTH_WAITING_FOR}
