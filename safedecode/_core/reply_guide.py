"""What a `Sequence` asks of the guide that holds its reply to a schema, or to tools."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol, Self

from safedecode._base import Adjustment, Mask, Override
from safedecode._reading import Reader
from safedecode._schema import GuideOutcome, LookAhead
from safedecode._tools import ToolCall
from safedecode._values import Conventions


class ReplyGuide(Protocol):
    """A schema's `Guide` and the tools' `CallGuide` are both of this kind. The first never has a call."""

    def fork(self) -> Self: ...

    def accept(self, token: int, reader: Reader, override: Override | None = None) -> None:
        """Takes the next token, which the reader has already read."""

    def note_push(self) -> None:
        """Records that the loop guard has had a hand in the next token."""

    def allowed(self) -> Mask | None:
        """Returns the tokens that may come next, or None if all may."""

    def restrict(self, adjustment: Adjustment) -> None:
        """Adds the masks for the next token."""

    def predicted(self) -> bytes:
        """Returns the text that most likely comes next, as far as the structure can tell."""

    def look_ahead(self, wanted: bytes, conventions: Conventions) -> LookAhead | None:
        """Begins to find out what the model meant by a token that the mask has removed."""

    def is_cut(self, reader: Reader) -> bool:
        """Whether an end here would cut a document or a call."""

    def outcome(self) -> GuideOutcome:
        """Judges the reply as if it ended here."""

    def without_calls(self, tokens: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
        """Yields the reply's tokens and their texts, less the text of its calls."""

    def message(self, content: str) -> dict[str, Any]:
        """Returns the assistant's turn, given its text outside reasoning and calls."""

    @property
    def fixed(self) -> bool:
        """Whether the next token is not the model's to choose, so that it must not be penalised."""

    @property
    def closing(self) -> bool:
        """Whether the budget narrowed the last mask."""

    @property
    def finished(self) -> bool:
        """Whether what it guides is over."""

    @property
    def broken(self) -> bool:
        """Whether the reply has turned out invalid."""

    @property
    def revisable(self) -> int:
        """How many bytes at the end of the reply a conversion could still take back."""

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        """The valid calls that are complete so far."""

    @property
    def in_call(self) -> bool:
        """Whether the reply is in a call, or in what may become one."""

    @property
    def may_hold_calls(self) -> bool:
        """Whether any of the text so far is a call, or may become one."""
