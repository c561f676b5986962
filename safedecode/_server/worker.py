"""Answers one request, in a thread of its own. It never waits for the client, so a slow reader holds up nobody."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from safedecode._api.answering import Answer, Batch
from safedecode._core import limits
from safedecode._core.host import Host, check_prompt_length
from safedecode._core.request import derived_seed
from safedecode._schema import WorkLimit
from .requests import Order
from .responses import Deltas, Json, end_of_choice, usage, whole_choice

_CONTEXT_IF_UNKNOWN = 8192
_NOTE_TOKENS = 128  # tokens by which a second attempt's prompt may be longer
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


@dataclass
class Served:
    """A model, and how it is served. Unless the host `shares_steps` among its callers, they take turns."""

    host: Host
    name: str
    defaults: Mapping[str, Any]
    shares_steps: bool
    is_strict: bool = False
    turn: threading.Lock = field(default_factory=threading.Lock)


class Work:
    """`deliver` is given each list of pieces of a stream, from the worker's thread."""

    def __init__(self, served: Served, deliver: Callable[[list[Json]], None]) -> None:
        self._served, self._deliver = served, deliver
        self.is_abandoned = False
        self._streams: dict[int, Deltas] = {}

    def run(self, order: Order) -> Finished:
        WARNINGS.set(warnings := list[str]())
        choices, shares = range(len(order.prompts)), self._served.shares_steps
        streams = {at: Deltas(is_chat=order.is_chat) for at in choices if order.streams}
        # What `--strict` may yet refuse must not be sent.
        self._streams = {} if self._served.is_strict else streams
        groups = [choices] if shares else [range(at, at + 1) for at in choices]
        batches = [self._batch(order, rows) for rows in groups]
        with contextlib.nullcontext() if shares else self._turn():
            answers = [answer for batch in batches for answer in batch.answer(self._after_token)]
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

    def _batch(self, order: Order, rows: range) -> Batch:
        options = dict(order.options)
        if options.get("seed") is not None and rows.start:  # the first choice is the library's reply to that seed
            options["seed"] = derived_seed(options["seed"], rows.start)
        with WorkLimit(limits.PREPARATION_WORK):
            batch = Batch(self._served.host, order.prompts[rows.start : rows.stop], options)
        context, longest = self._served.host.context_length, max(len(job.tokens) for job in batch.jobs)
        check_prompt_length(longest, context)
        tokens_left = context - longest if context else max(_CONTEXT_IF_UNKNOWN, options.get("max_new_tokens", 0))
        if batch.jobs[0].request.is_guided and not self._served.shares_steps:
            tokens_left = max(tokens_left - _NOTE_TOKENS, tokens_left // 2, 1)
        batch.keywords["max_new_tokens"] = min(options.get("max_new_tokens", tokens_left), tokens_left)
        jobs = zip(rows, batch.jobs, strict=True)
        batch.jobs = [replace(job, stream=self._streams.get(at), step_work=limits.REPLY_WORK) for at, job in jobs]
        return batch

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        while not self._served.turn.acquire(timeout=0.1):
            self._after_token()
        try:
            self._after_token()
            yield
        finally:
            self._served.turn.release()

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
