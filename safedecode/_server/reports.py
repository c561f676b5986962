"""What every protocol tells a client beside the turn itself: what we did to it, and what it cost."""

import contextvars
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple, Self

from safedecode._api.result import Result
from safedecode._api.turn_events import TurnEnd
from safedecode._tools import ToolCall
from .json_objects import Json

WARNINGS: contextvars.ContextVar[list[str]] = contextvars.ContextVar("warnings")


def warn_client(message: object) -> None:
    """Adds a warning to the response of the request that this thread is answering."""
    WARNINGS.get([]).append(str(message))


def warn_of_hosted_tool(kind: str) -> None:
    warn_client(f"the tool of the type {kind!r:.80} was left out, since only its vendor can run it or describe it")


def report_of(result: Result, warnings: list[str]) -> Json:
    """Returns a response's `safedecode` object, which is the same in every protocol."""
    return {
        "changes": [asdict(change) for change in result.changes],
        "discarded": result.discarded,
        "loops": len(result.loops),
        "valid": result.valid,
        "error": result.error,
        "attempts": result.attempts,
        "confidence": result.confidence,
        "evidence": result.evidence,
        "ungrounded": result.ungrounded,
        "withheld_tool_calls": [function_call(call) for call in result.withheld_tool_calls],
        "warnings": [*dict.fromkeys(warnings)],
    }


def function_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments_text(call)}}


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


class Usage(NamedTuple):
    """Counts of tokens. The cached ones are among the prompt's, and the reasoning's among the completion's."""

    prompt: int
    cached: int
    completion: int
    reasoning: int

    @classmethod
    def of(cls, ends: Sequence[TurnEnd], n: int = 1) -> Self:
        """A prompt counts once, though it has `n` choices."""
        return cls(
            prompt=sum(end.answer.reply.prompt_tokens for end in ends[::n]),
            cached=sum(end.answer.reply.cached_tokens for end in ends[::n]),
            completion=sum(len(end.answer.reply.ids) for end in ends),
            reasoning=sum(end.reasoning_tokens for end in ends),
        )
