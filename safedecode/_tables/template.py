"""`--prompt`: a text in which each `{name}` stands for a row's cell."""

import json
import re
from collections.abc import Mapping
from typing import Any

from safedecode._base import PolicyError

# A shell's quotes leave `\n` as it is typed.
_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\\\": "\\", "{{": "{", "}}": "}"}
_MARK = re.compile(r"\\[nt\\]|\{\{|\}\}|\{(?P<column>[^{}]+)\}")


class PromptTemplate:
    def __init__(self, text: str) -> None:
        self._text = text
        self.columns = [mark["column"] for mark in _MARK.finditer(text) if mark["column"]]
        if not self.columns:
            raise PolicyError("--prompt names no column, so every row would ask the same: write one as in {text}")

    def fill(self, cells: Mapping[str, Any]) -> str:
        """Returns a row's prompt. A cell goes in as it is, whatever braces or backslashes it holds."""

        def replacement(mark: re.Match[str]) -> str:
            if mark["column"]:
                return cell_text(cells[mark["column"]])
            return _ESCAPES[mark[0]]

        return _MARK.sub(replacement, self._text)


def cell_text(value: Any) -> str:
    """Returns a text as it is, nothing for a null, and any other value as JSON."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)
