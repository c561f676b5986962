"""Other people's text, made safe to show: nothing in it may move the cursor or reorder the line."""

import os
import re
from typing import IO

from rich.console import Console
from rich.style import Style

from safedecode._reading import Mode

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SHORT = {"\n": "\\n", "\t": "\\t", "\r": "\\r"}
MODE_STYLES: dict[Mode, Style] = {"prose": Style(), "code": Style(color="cyan"), "json": Style(color="green")}


def visible(text: str, keep: str = "\n\t") -> str:
    """Control characters, but for those in `keep`, as JSON would escape them."""

    def escape(found: re.Match[str]) -> str:
        return found[0] if found[0] in keep else _SHORT.get(found[0], f"\\u{ord(found[0]):04x}")

    return _CONTROLS.sub(escape, text)


def quoted(text: str) -> str:
    """A token or an excerpt on one line, with its spaces showing."""
    return f'"{visible(text, keep="")}"'


def console(file: IO[str] | None = None, *, stderr: bool = False) -> Console:
    """A console that reads no markup, and writes no escape codes to a pipe or under `NO_COLOR`."""
    return Console(
        file=file,
        stderr=stderr,
        markup=False,
        emoji=False,
        highlight=False,
        force_jupyter=False,
        color_system=None if os.environ.get("NO_COLOR") else "auto",
    )
