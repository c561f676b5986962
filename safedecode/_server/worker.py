"""Answers one request, in a thread of its own. It never waits for the client, so a slow reader holds up nobody."""

import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from safedecode._api.answering import Answer, Batch
from safedecode._core import limits
from safedecode._core.host import Host, check_prompt_length
from safedecode._schema import WorkLimit
from .requests import Order
from .responses import Deltas, Json, end_of_choice, usage, whole_choice

_CONTEXT_IF_UNKNOWN = 8192
_CHECK_SECONDS = 0.1
_ERROR_KINDS = {401: "authentication", 403: "permission", 429: "rate_limit", 500: "server"}
WARNINGS: contextvars.ContextVar[list[str]] = contextvars.ContextVar("warnings")


class Refusal(Exception):
    """An error in OpenAI's shape."""

    def __init__(self, status: int, message: str, **more: Any) -> None:
        kind = _ERROR_KINDS.get(status, "invalid_request")
        self.status = status
        self.body = {"error": {"code": status, "message": message, "type": f"{kind}_error", **more}}


class Finished(NamedTuple):
    choices: list[Json]
    usage: Json


class Turns:
    """Lets requests run one at a time, in the order of their arrival. A lock would let later ones overtake."""

    def __init__(self) -> None:
        self._waiting: deque[object] = deque()
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def taken(self, check: Callable[[], None]) -> Iterator[None]:
        """Waits for a turn. `check` is called meanwhile, and may raise to give up."""
        ticket = object()
        try:
            with self._changed:
                self._waiting.append(ticket)
                while self._waiting[0] is not ticket:
                    self._changed.wait(_CHECK_SECONDS)
                    check()
            check()
            yield
        finally:
            with self._changed:
                self._waiting.remove(ticket)
                self._changed.notify_all()


@dataclass
class Served:
    """A model, and how it is served. Requests that cannot share the host's passes take `turns`."""

    host: Host
    name: str
    defaults: Mapping[str, Any]
    is_strict: bool = False
    turns: Turns = field(default_factory=Turns)


class Work:
    """`deliver` is given each list of pieces of a stream, from the worker's thread."""

    def __init__(self, served: Served, deliver: Callable[[list[Json]], None]) -> None:
        self._served, self._deliver = served, deliver
        self.is_abandoned = False
        self._streams: dict[int, Deltas] = {}

    def run(self, order: Order) -> Finished:
        WARNINGS.set(warnings := list[str]())
        choices = range(len(order.prompts))
        streams = {at: Deltas(is_chat=order.is_chat) for at in choices if order.streams}
        # What `--strict` may yet refuse must not be sent.
        self._streams = {} if self._served.is_strict else streams
        batch = self._batch(order)
        with contextlib.ExitStack() as turn:
            if not self._served.host.shares_passes(batch.jobs, batch.keywords):
                turn.enter_context(self._served.turns.taken(self._after_token))
            answers = batch.answer(self._after_token)
        ends = [end_of_choice(answer, [*dict.fromkeys(warnings)], is_chat=order.is_chat) for answer in answers]
        if self._served.is_strict and (changes := [each for end in ends for each in end["safedecode"]["changes"]]):
            listed = ", ".join(f"{change['pointer']!r} ({change['cause']})" for change in changes)
            raise Refusal(422, f"these values would not be the model's own: {listed}", changes=changes)
        self._streams = streams
        for at, stream in streams.items():
            stream.finish(answers[at])
        self._after_token()
        whole = [{"index": at, **self._opening(order, answers[at]), **ends[at]} for at in choices]
        return Finished(whole, usage(answers, order.n))

    def _batch(self, order: Order) -> Batch:
        options = order.options
        with WorkLimit(limits.PREPARATION_WORK):
            batch = Batch(self._served.host, order.prompts, options)
        context, longest = self._served.host.context_length, max(len(job.tokens) for job in batch.jobs)
        check_prompt_length(longest, context)
        tokens_left = context - longest if context else max(_CONTEXT_IF_UNKNOWN, options.get("max_new_tokens", 0))
        batch.keywords["max_new_tokens"] = min(options.get("max_new_tokens", tokens_left), tokens_left)
        jobs = enumerate(batch.jobs)
        batch.jobs = [replace(job, stream=self._streams.get(at), step_work=limits.REPLY_WORK) for at, job in jobs]
        return batch

    def _after_token(self) -> None:
        if self.is_abandoned:
            raise Refusal(499, "the client left")
        # Another caller's step may add pieces meanwhile.
        pieces = [
            {"index": at, **stream.pieces.pop(0), "finish_reason": None}
            for at, stream in self._streams.items()
            for _ in range(len(stream.pieces))
        ]
        if pieces:
            self._deliver(pieces)

    @staticmethod
    def _opening(order: Order, answer: Answer) -> Json:
        if order.streams:
            return {"delta": {}} if order.is_chat else {"text": ""}
        return whole_choice(answer, is_chat=order.is_chat)
