"""`safedecode audit`: loops and penalties in a log of replies. It loads only the tokenizer."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from safedecode._api.prompts import encode
from safedecode._base import SafeDecodeError
from safedecode._base.text_files import name_of, write_text
from safedecode._core import Rules
from safedecode._policy import to_data
from safedecode._policy.checks import refuse
from safedecode._report.audit import Audit, audit_page, audit_view
from safedecode._report.audit_replay import LogEntry, replay_all
from safedecode._report.text import console
from safedecode._vocabulary import Vocabulary
from .batch import EXAMPLE_ROW, input_digest
from .flags import JsonFlag, check_writable, merged, read_sources, with_tokenizer_flags
from .input_rows import Line, plain_text, read_lines, read_row
from .logs import read_turns
from .messages import error_text, input_path, json_line, progress_of, say
from .model import load_tokenizer
from .settings import model_name

_EXAMPLE_ROW = '{"prompt": "...", "reply": "..."}'
_REMEMBERED_TURNS = 100_000
_MOST_WORKERS = 8  # by default; each holds the tokenizer's tables
_LOG_HELP = "A server's log, or rows of prompt and reply; - is standard input."
_INPUT_HELP = "Where LOG is the output of a batch: its input."
_WORKERS_HELP = f"Processes (default: one a core, up to {_MOST_WORKERS})."


@with_tokenizer_flags
def audit(
    log: Annotated[str, typer.Argument(metavar="LOG.jsonl", help=_LOG_HELP)],
    batch_input: Annotated[Path | None, typer.Option("--input", "-i", metavar="IN.jsonl", help=_INPUT_HELP)] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page of the worst replies.")] = None,
    workers: Annotated[int | None, typer.Option(metavar="N", min=1, help=_WORKERS_HELP)] = None,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Find the loops and penalised words in a log of replies. Loads only the tokenizer."""
    policy, path = merged(read_sources(flags)), input_path(log)
    name = model_name(flags["model"], "tokenizer_config.json", "tokenizer.json", "config.json")
    if html:
        check_writable(html, path, *filter(None, [batch_input]))
    total = sum(1 for _ in read_lines(path, _EXAMPLE_ROW)) if path and path.is_file() else None
    lines, asked = _opened(path, batch_input)

    tokenizer = load_tokenizer(name)
    rules = Rules.of(policy, Vocabulary.of(tokenizer))
    seen: set[int] = set()
    report = Audit(name, to_data(policy), has_guard=rules.guard.guards)
    with progress_of(total, "rows") as advance:

        def entries() -> Iterator[LogEntry]:
            for line in lines:
                try:
                    yield from _entries(line, asked, tokenizer, seen)
                except Exception as error:  # a row may have any shape, and a chat template may raise anything
                    report.add_error(line.number, error_text(error))
                advance(1)

        for entry, finding in replay_all(rules, entries(), workers or min(os.cpu_count() or 1, _MOST_WORKERS)):
            if isinstance(finding, Exception):
                report.add_error(entry.origin["line"], error_text(finding))
            else:
                report.add(entry, finding)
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


def _opened(path: Path | None, batch_input: Path | None) -> tuple[Iterator[Line], dict[Any, Line] | None]:
    """The log's lines, and those of the batch's input by number. The first line shows whether the two belong."""
    lines = read_lines(path, _EXAMPLE_ROW)
    if (first := next(lines, None)) is None:
        raise SafeDecodeError(f"{name_of(path)} is empty")
    try:
        row = read_row(first)
    except SafeDecodeError:
        row = {}
    asked: dict[Any, Line] | None = None
    if batch_input:
        asked = {line.number: line for line in read_lines(batch_input, EXAMPLE_ROW)}
    if asked is None and row.keys() >= {"line", "run"} and not row.keys() & {"prompt", "messages"}:
        raise SafeDecodeError(f"{name_of(path)} is the output of batch, which holds no prompts: give --input IN.jsonl")
    is_ours = row and "custom_id" not in row
    if asked is not None and is_ours and str(row.get("run")).partition("-")[0] != input_digest(asked.values()):
        raise SafeDecodeError(f"{name_of(path)} is not what batch wrote for {batch_input}")
    if asked and not is_ours:  # OpenAI's batches go by an id
        asked = {read_row(line).get("custom_id"): line for line in asked.values()}
    return itertools.chain([first], lines), asked


def _entries(line: Line, asked: Mapping[Any, Line] | None, tokenizer: Any, seen: set[int]) -> Iterator[LogEntry]:
    """An agent's log has each turn again in every later request, so those that have been `seen` are left out."""
    row = read_row(line)
    key = "custom_id" if "custom_id" in row else "line"
    if row.get("error") and (asked is not None or key == "custom_id"):
        raise SafeDecodeError(f"the batch gave it no reply: {row['error']}")
    if asked is not None:
        if not isinstance(row.get(key), int | str) or row[key] not in asked:
            refuse(key, "that of a row of the input", row.get(key))
        row = {**read_row(asked[row[key]]), **row}
    has_id = row.keys() & {"id", "custom_id"}
    origin = {"line": line.number} | ({"id": row.get("custom_id", row.get("id"))} if has_id else {})
    turns = read_turns(row)
    for number, turn in enumerate(turns, 1):
        digest = hash((plain_text(turn.prompt[-1:]), turn.reply))
        if turn.is_last or digest not in seen:
            place, text = origin | ({"turn": number} if len(turns) > 1 else {}), plain_text(turn.prompt)
            tokens, was_rewound = _prompt_tokens(tokenizer, turn.prompt), turn.is_last and bool(row.get("discarded"))
            yield LogEntry(place, text, tokens, turn.reply, was_rewound, turn.is_truncated)
        seen.add(digest)
    if len(seen) > _REMEMBERED_TURNS:
        seen.clear()


def _prompt_tokens(tokenizer: Any, prompt: Any) -> list[int]:
    """A log may be of another model, or hold what this one's template refuses. Its text then has to do."""
    with contextlib.suppress(SafeDecodeError):
        return encode(tokenizer, prompt).tokens
    return encode(tokenizer, plain_text(prompt) or " ").tokens
