"""What a protocol has to do: read a body as a `Submission`, and spell the events that come back."""

import abc
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from safedecode._api.order import Order
from safedecode._api.turn_events import TurnEvent, TurnStream
from .json_objects import Json
from .refusals import Refusal
from .reports import WARNINGS
from .served import Served


@dataclass(frozen=True, kw_only=True)
class Submission:
    """One request, checked, and with nothing left of its protocol."""

    prompts: list[Any]
    order: Order
    streams: bool = False
    n: int = 1  # choices for each prompt
    stream_kind: type[TurnStream] = TurnStream
    scores_prompts: bool = False
    wants_reply: bool = True


class Translator(abc.ABC):
    """One request in one protocol. Its methods give the frames of a stream, and build the whole `body` as they go.

    So a response is the same whether it is streamed or not.
    """

    submission: Submission

    def __init__(self, body: Json, served: Served) -> None:
        """Reads the body into `submission`, or raises an error that begins with the field at fault."""
        self._served = served
        self._warnings = WARNINGS.get([])

    @abc.abstractmethod
    def opening(self, prompt_tokens: int) -> Iterator[str]:
        """Begins the response to a request that has been accepted."""

    @abc.abstractmethod
    def frames(self, choice: int, event: TurnEvent) -> Iterator[str]:
        """Adds an event. The ends come last, in the order of their choices, and the last of them ends the response."""

    @abc.abstractmethod
    def ping(self) -> str:
        """Returns a frame that says nothing, but keeps the client from giving up."""

    @abc.abstractmethod
    def failure(self, refusal: Refusal) -> Iterator[str]:
        """Ends a stream that has begun, with an error."""

    @abc.abstractmethod
    def body(self) -> Json:
        """Returns the whole response."""

    def streams_refusal(self, refusal: Refusal) -> bool:
        """Whether clients look for this error in a stream, though it is known before the stream begins."""
        return False


def data_frame(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


def named_frame(data: Json) -> str:
    return f"event: {data['type']}\n{data_frame(data)}"
