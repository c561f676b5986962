"""`Explanation`: what `explain` returns, and the ways to look at it."""

from __future__ import annotations

import html
import os
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

from rich.console import RenderableType

from safedecode._base.text_files import write_text
from safedecode._report import page, steps, terminal
from safedecode._report.steps import Token
from safedecode._report.text import console

if TYPE_CHECKING:
    from safedecode._api.result import Result


@dataclass(frozen=True, repr=False)
class Explanation:
    """One reply, token by token. In a notebook it shows as a page; `print` gives plain text."""

    prompt: str
    result: Result
    tokens: tuple[Token, ...]

    @property
    def summary(self) -> dict[str, int]:
        """How many tokens there are, how many repeats were spared or paid, and how many steps have each mark."""
        return steps.summary(self.tokens)

    def show(self, file: IO[str] | None = None, *, every_token: bool = False) -> None:
        """Print the reply, in colour on a terminal, and a table of the steps at which something happened."""
        output = console(file)
        view = terminal.view(self.tokens, self.result, has_styles=bool(output.color_system), every_token=every_token)
        output.print(view, soft_wrap=True)

    def to_html(self) -> str:
        """A page that needs no other file and no network."""
        return page.render(self.prompt, self.result, self.tokens)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        write_text(Path(path), self.to_html())

    def __str__(self) -> str:
        return terminal.view(self.tokens, self.result, has_styles=False).plain

    def __repr__(self) -> str:
        return f"<Explanation: {terminal.summary_line(self.tokens, self.result)}>"

    def __rich__(self) -> RenderableType:
        return terminal.view(self.tokens, self.result, has_styles=True)

    def _repr_html_(self) -> str:
        # In a frame, the page's styles and script and the notebook's cannot reach each other.
        return (
            '<div><iframe title="safedecode explanation" sandbox="allow-scripts" '
            f'style="width:100%;height:40rem;border:0" srcdoc="{html.escape(self.to_html())}"></iframe></div>'
        )
