"""What goes wrong with a request, as a status and a message, and in the shape of each vendor's errors."""

import re
from typing import Any, Self

from safedecode._base import EngineError, SafeDecodeError, first_line
from safedecode._base.errors import PromptTooLongError
from .json_objects import Json

OVERFLOW = "context_length_exceeded"
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_OPENAI_KINDS = {**_KINDS, 500: "server_error"}
_ANTHROPIC_KINDS = {**_KINDS, 404: "not_found_error", 413: "request_too_large", 500: "api_error"}
# An error about a value begins with its path.
_LEADING_PATH = re.compile(r"(?P<path>(?P<field>\w+)(?:\.\w+|\[\d+\])*)")


class Refusal(Exception):
    """`param` is the field at fault, and `details` are further members of the error."""

    def __init__(
        self, status: int, message: str, *, code: str | None = None, param: str | None = None, **details: Any
    ) -> None:
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self._details = details

    @classmethod
    def of(cls, error: Exception, body: Json) -> Self:
        """Says whose fault an error is, and which of the body's fields it is about."""
        if isinstance(error, PromptTooLongError):
            # Agents compact their history when they see this code, or these first words.
            message = f"prompt is too long: {error.length} tokens > {error.context_length - 1} maximum"
            message += f"; the model's context holds {error.context_length:,}, with the reply"
            param = next(filter(body.get, ("messages", "input", "prompt")), None)
            return cls(400, message, code=OVERFLOW, param=param)
        if isinstance(error, EngineError):
            return cls(500, str(error))
        if isinstance(error, SafeDecodeError):
            leading = _LEADING_PATH.match(str(error))
            return cls(400, str(error), param=leading["path"] if leading and leading["field"] in body else None)
        if isinstance(error, RecursionError):
            return cls(400, "the request is nested too deeply")
        return cls(500, f"{type(error).__name__}: {first_line(error)}")

    def for_openai(self) -> Json:
        kind = _OPENAI_KINDS.get(self.status, "invalid_request_error")
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code, **self._details}
        }

    def for_anthropic(self) -> Json:
        kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message, **self._details}}
