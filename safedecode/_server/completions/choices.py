"""What chat and raw completions share: their limits, schemas and log-probabilities, and a response of choices."""

import abc
import time
import uuid
from collections.abc import Iterator
from typing import Annotated, ClassVar, TypedDict

from safedecode._api.answering import Answer
from safedecode._api.turn_events import TurnEnd, TurnEvent
from safedecode._base import PolicyError
from safedecode._policy import checks
from safedecode._policy.checks import wanted, whole_number
from ..fields import AnyObject, StopTextsField, TopCount, limit_keywords, schema_keywords, stop_keywords
from ..json_objects import Json, JsonObject
from ..refusals import Refusal
from ..reports import Usage, report_of
from ..samplers import Count
from ..served import Served
from ..translator import Translator, data_frame

MOST_CHOICES = 16
LIMIT_NAMES = ("n_predict", "max_new_tokens", "max_tokens", "max_completion_tokens")
_FINISH_REASONS = {"answered": "stop", "withheld": "stop", "called": "tool_calls", "cut": "length"}


class ChoiceFields(TypedDict, total=False):
    stream_options: AnyObject
    n: Annotated[int, whole_number(1, MOST_CHOICES)]
    max_tokens: Count
    max_completion_tokens: Count
    n_predict: Count
    max_new_tokens: Count
    stop: StopTextsField
    logprobs: Annotated[bool | int, wanted("true, false or a number")]
    top_logprobs: TopCount
    response_format: AnyObject
    json_schema: AnyObject


def choice_keywords(fields: Json, messages: list[Json]) -> Json:
    """Translates the `ChoiceFields` into keywords of `generate`."""
    keywords = limit_keywords(fields, *LIMIT_NAMES) | stop_keywords(fields, "stop") | _schema(fields, messages)
    logprobs = fields.get("logprobs", bool(fields.get("top_logprobs")))
    if logprobs is not False:
        top_count = fields.get("top_logprobs", 0) if logprobs is True else logprobs
        keywords["logprobs"] = True
        keywords["top_logprobs"] = checks.check(TopCount, "logprobs", top_count)
    return keywords


def _schema(fields: Json, messages: list[Json]) -> Json:
    form = JsonObject(fields.get("response_format") or {"type": "text"}, "response_format")
    kind = form.one_of("type", "text", "json_object", "json_schema")
    if "json_schema" in fields:
        if kind != "text":
            raise PolicyError("response_format and json_schema both give a schema: give one of them")
        return schema_keywords("json_schema", fields["json_schema"], messages)
    if kind == "text":
        return {}
    if kind == "json_schema" and not any(isinstance(form.members.get(key), dict) for key in ("json_schema", "schema")):
        form.refuse("json_schema", "an object with a schema")
    return schema_keywords(form.path, form.members, messages)


class ChoicesTranslator(Translator):
    _ID_PREFIX: ClassVar[str]
    _OBJECT: ClassVar[str]
    _CHUNK_OBJECT: ClassVar[str]

    def __init__(self, body: Json, served: Served) -> None:
        super().__init__(body, served)
        self._head = {"id": f"{self._ID_PREFIX}-{uuid.uuid4().hex}", "created": int(time.time()), "model": served.name}
        self._includes_usage = bool(JsonObject(body, "").child("stream_options").members.get("include_usage"))
        self._ends: list[TurnEnd] = []
        self._choices: list[Json] = []

    @property
    def _count(self) -> int:
        return len(self.submission.prompts) * self.submission.n

    def frames(self, choice: int, event: TurnEvent) -> Iterator[str]:
        for piece in self._pieces(choice, event):
            yield self._piece_frame(choice, piece)
        if isinstance(event, TurnEnd):
            yield from self._end_choice(choice, event)

    def ping(self) -> str:
        return ": ping\n\n"

    def failure(self, refusal: Refusal) -> Iterator[str]:
        yield data_frame(refusal.for_openai())

    def body(self) -> Json:
        return {**self._head, "object": self._OBJECT, "choices": self._choices, "usage": self._usage()}

    @abc.abstractmethod
    def _pieces(self, choice: int, event: TurnEvent) -> Iterator[Json]:
        """Adds an event to its choice, and yields what a stream sends of it."""

    @abc.abstractmethod
    def _content(self, choice: int) -> tuple[Json, Json]:
        """Returns a finished choice's content, and the empty piece that stands for it in its last chunk."""

    @abc.abstractmethod
    def _logprobs(self, choice: int, answer: Answer) -> Json: ...

    def _end_choice(self, choice: int, end: TurnEnd) -> Iterator[str]:
        answer = end.answer
        whole, empty = self._content(choice)
        ending = {
            "index": choice,
            "finish_reason": _FINISH_REASONS[end.reason],
            "logprobs": None if answer.reply.logprobs is None else self._logprobs(choice, answer),
            "safedecode": report_of(answer.result, self._warnings),
        }
        self._ends.append(end)
        self._choices.append(whole | ending)
        yield data_frame(self._chunk([empty | ending]))
        if len(self._ends) < self._count:
            return
        if self._includes_usage:
            yield data_frame(self._chunk([]) | {"usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _piece_frame(self, choice: int, piece: Json) -> str:
        return data_frame(self._chunk([{"index": choice, **piece, "finish_reason": None}]))

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self._CHUNK_OBJECT, "choices": choices}

    def _usage(self) -> Json:
        usage = Usage.of(self._ends, self.submission.n)
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }
