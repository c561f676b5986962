"""`safedecode audit`: loops and taxes in a log of replies. It loads only the tokenizer."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from safedecode._base.errors import SafeDecodeError
from safedecode._base.text_files import name_of, write_text
from safedecode._cli.batch_input import EXAMPLE_ROW
from safedecode._cli.fingerprints import input_digest
from safedecode._cli.flags import JsonFlag, check_writable, with_tokenizer_flags
from safedecode._cli.input_rows import Line, content_text, plain_text, read_conversation, read_lines, read_row
from safedecode._cli.messages import error_text, input_path, json_line, say
from safedecode._cli.policy_flags import merged, read_sources
from safedecode._cli.progress import progress_of
from safedecode._cli.settings import model_name
from safedecode._policy import to_data
from safedecode._policy.checks import refuse
from safedecode._report.text import console

if TYPE_CHECKING:
    from safedecode._report.audit_replay import LogEntry

_EXAMPLE_ROW = '{"prompt": "...", "reply": "..."}'
_MOST_WORKERS = 8  # by default; each holds the tokenizer's tables

_Log = Annotated[
    str, typer.Argument(metavar="LOG.jsonl", help="Rows of prompt or messages, and reply; - is standard input.")
]
_Input = Annotated[
    Path | None, typer.Option("--input", "-i", metavar="IN.jsonl", help="Where LOG is the output of batch: its input.")
]
_Html = Annotated[
    Path | None, typer.Option("--html", metavar="FILE", help="Also write a page, with the worst replies marked.")
]
_Workers = Annotated[
    int | None,
    typer.Option("--workers", metavar="N", min=1, help=f"Processes (default: one a core, up to {_MOST_WORKERS})."),
]


@with_tokenizer_flags
def audit(
    log: _Log,
    batch_input: _Input = None,
    html: _Html = None,
    workers: _Workers = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Find the loops and taxed words in a log of replies. Loads only the tokenizer."""
    policy, path = merged(read_sources(flags)), input_path(log)
    name = model_name(flags["model"], "tokenizer_config.json", "tokenizer.json", "config.json")
    if html:
        check_writable(html, path, *filter(None, [batch_input]))
    total = sum(1 for _ in read_lines(path, _EXAMPLE_ROW)) if path and path.is_file() else None
    lines, asked = _opened(path, batch_input)

    from safedecode._cli.model import load_tokenizer
    from safedecode._core.rules import Rules
    from safedecode._report.audit import Audit
    from safedecode._report.audit_views import audit_page, audit_view
    from safedecode._report.audit_workers import replay_all
    from safedecode._vocabulary import Vocabulary

    tokenizer = load_tokenizer(name)
    rules = Rules.of(policy, Vocabulary.of(tokenizer))
    report = Audit(name, to_data(policy), has_guard=rules.guard.guards)
    with progress_of(total, "replies") as advance:

        def entries() -> Iterator[LogEntry]:
            for line in lines:
                try:
                    yield _read_entry(line, asked, tokenizer)
                except Exception as error:  # a chat template is a program, and may raise anything at a row
                    report.add_error(line.number, error_text(error))
                    advance(1)

        for entry, finding in replay_all(rules, entries(), workers or min(os.cpu_count() or 1, _MOST_WORKERS)):
            if isinstance(finding, Exception):
                report.add_error(entry.origin["line"], error_text(finding))
            else:
                report.add(entry, finding)
            advance(1)
    first_error = "".join(f"line {error['line']}: {error['error']}" for error in report.errors[:1])
    if not report.replies:
        raise SafeDecodeError(f"no reply could be read from {name_of(path)}; {first_error}")
    if as_json:
        print(json_line(report.data()))
    else:
        console().print(audit_view(report))
    if report.bad_lines:
        say(f"warning: {report.bad_lines:,} of the lines were left out; the first is {first_error}")
    if html:
        write_text(html, audit_page(report))
        say(f"wrote {html}")


def _opened(path: Path | None, batch_input: Path | None) -> tuple[Iterator[Line], dict[int, Line] | None]:
    """The log's lines, and those of the batch's input by number. The first line shows whether the two belong."""
    lines = read_lines(path, _EXAMPLE_ROW)
    if (first := next(lines, None)) is None:
        raise SafeDecodeError(f"{name_of(path)} is empty")
    try:
        row = read_row(first)
    except SafeDecodeError:
        row = {}
    asked = {line.number: line for line in read_lines(batch_input, EXAMPLE_ROW)} if batch_input else None
    if asked is None and row.keys() >= {"line", "run"} and not row.keys() & {"prompt", "messages"}:
        raise SafeDecodeError(f"{name_of(path)} is the output of batch, which holds no prompts: give --input IN.jsonl")
    if asked is not None and row and str(row.get("run")).partition("-")[0] != input_digest(asked.values()):
        raise SafeDecodeError(f"{name_of(path)} is not what batch wrote for {batch_input}")
    return itertools.chain([first], lines), asked


def _read_entry(line: Line, asked: Mapping[int, Line] | None, tokenizer: Any) -> LogEntry:
    from safedecode._report.audit_replay import LogEntry

    row = read_row(line)
    prompt, reply = _prompt_and_reply(row if asked is None else _joined(row, asked))
    origin = {"line": line.number} | ({"id": row["id"]} if "id" in row else {})
    tokens = _prompt_tokens(tokenizer, prompt)
    return LogEntry(origin, plain_text(prompt), tokens, reply, bool(row.get("discarded")), _is_truncated(row))


def _is_truncated(row: Mapping[str, Any]) -> bool:
    """As batch and OpenAI, Anthropic or Ollama say it."""
    reasons = (str(row.get(key)).lower() for key in ("finish_reason", "stop_reason", "done_reason"))
    return row.get("truncated") is True or any(reason in ("length", "max_tokens") for reason in reasons)


def _joined(row: Mapping[str, Any], asked: Mapping[int, Line]) -> Mapping[str, Any]:
    if "error" in row:
        raise SafeDecodeError(f"batch gave it no reply: {row['error']}")
    if not isinstance(row.get("line"), int) or row["line"] not in asked:
        refuse("line", "the number of a row of the input", row.get("line"))
    return {**read_row(asked[row["line"]]), **row}


def _prompt_and_reply(row: Mapping[str, Any]) -> tuple[Any, str]:
    """The reply is `reply`, batch's `text`, or the last of the messages."""
    prompt = read_conversation(row)
    reply = row.get("reply", row.get("text"))
    if reply is None and isinstance(prompt, list) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
        return prompt[:-1], content_text(prompt[-1].get("content"))
    if not isinstance(reply, str):
        refuse("reply", "text", reply)
    return prompt, reply


def _prompt_tokens(tokenizer: Any, prompt: Any) -> list[int]:
    from safedecode._api.prompts import encode

    if getattr(tokenizer, "chat_template", None):
        # Many templates take a message's content only as a string.
        return encode(tokenizer, prompt if isinstance(prompt, str) else [_flattened(message) for message in prompt])
    return encode(tokenizer, plain_text(prompt))


def _flattened(message: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**message, "content": content_text(message.get("content"))}
