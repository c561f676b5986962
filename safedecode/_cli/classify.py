"""`safedecode classify`: the spans of a finished text. It needs no model."""

from dataclasses import asdict
from typing import Annotated

import typer
from rich.text import Text

from safedecode import _reading
from safedecode._base.text_files import read_text
from safedecode._cli.flags import JsonFlag
from safedecode._cli.messages import input_path, json_line
from safedecode._report.text import MODE_STYLES, console, quoted, visible

_File = Annotated[str, typer.Argument(metavar="FILE", help="The text; - or nothing reads standard input.")]


def classify(file: _File = "-", as_json: JsonFlag = False) -> None:
    """Split a text into prose, code and JSON."""
    text = read_text(input_path(file))
    spans = _reading.classify(text)
    if as_json:
        print(json_line([asdict(span) | {"text": text[span.start : span.end]} for span in spans]))
        return
    terminal = console()
    for span in spans:
        has_language = span.language not in (None, span.mode)
        heading = f"── {span.mode}{f' {quoted(str(span.language))}' if has_language else ''} {span.start}-{span.end}"
        body = visible(text[span.start : span.end].removesuffix("\n"))
        if terminal.color_system:
            terminal.print(Text(heading, "dim"), Text(body, MODE_STYLES[span.mode]), sep="\n", soft_wrap=True)
        else:  # many times quicker, and tabs stay tabs
            print(heading, body, sep="\n")
