"""`safedecode audit`: loops and penalties in a log of replies. It loads only the tokenizer."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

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
from .fingerprints import input_digest
from .flags import JsonFlag, check_writable, merged, read_sources, with_tokenizer_flags
from .input_rows import Line, content_text, plain_text, read_conversation, read_lines, read_row
from .messages import error_text, input_path, json_line, progress_of, say
from .model import load_tokenizer
from .settings import model_name
from .table_rows import EXAMPLE_ROW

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
    policy = merged(read_sources(flags))
    path = input_path(log)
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
    turns = _read_turns(row)
    for number, turn in enumerate(turns, 1):
        digest = hash((plain_text(turn.prompt[-1:]), turn.reply))
        if turn.is_last or digest not in seen:
            place = origin | ({"turn": number} if len(turns) > 1 else {})
            text = plain_text(turn.prompt)
            tokens = _prompt_tokens(tokenizer, turn.prompt)
            was_rewound = turn.is_last and bool(row.get("discarded"))
            yield LogEntry(place, text, tokens, turn.reply, was_rewound, turn.is_truncated)
        seen.add(digest)
    if len(seen) > _REMEMBERED_TURNS:
        seen.clear()


def _prompt_tokens(tokenizer: Any, prompt: Any) -> list[int]:
    """A log may be of another model, or hold what this one's template refuses. Its text then has to do."""
    with contextlib.suppress(SafeDecodeError):
        return encode(tokenizer, prompt).tokens
    return encode(tokenizer, plain_text(prompt) or " ").tokens


_REPLY_KEYS = ("reply", "text", "completion", "response", "choices", "message")
_SHAPES = (
    f"a row needs 'prompt', 'messages' or 'request', with a reply under one of {', '.join(map(repr, _REPLY_KEYS))} "
    "or among its messages; or else 'conversations', as in ShareGPT"
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}


class LoggedTurn(NamedTuple):
    prompt: Any  # a text, or the messages before it
    reply: str  # with its reasoning and its calls
    is_last: bool
    is_truncated: bool


def _read_turns(row: Mapping[str, Any]) -> list[LoggedTurn]:
    """The assistant's turns in a row of a log, in whichever shape a server, a batch or a data set wrote it."""
    request = _body(row.get("request", row))
    if isinstance(shared := row.get("conversations"), list):
        roles = (_SHAREGPT_ROLES.get(each["from"], each["from"]) for each in shared)
        messages = [{"role": role, "content": each["value"]} for role, each in zip(roles, shared, strict=True)]
        request = {"messages": messages}
    is_asked = isinstance(request, dict) and request.keys() & {"prompt", "messages"}
    if is_asked and request.get("messages") is not None:  # chat data sets repeat the first question as `prompt`
        request = {"messages": request["messages"]}
    prompt: Any = read_conversation(request) if is_asked else ""
    replies = list(_replies(row))
    history = prompt if isinstance(prompt, list) else []
    earlier = [at for at, message in enumerate(history) if message["role"] == "assistant"]
    if replies and earlier[-1:] == [len(prompt) - 1]:  # a prefill, which the reply continues
        earlier.pop()
    ends = [not replies and at == len(prompt) - 1 for at in earlier]
    turns = [
        LoggedTurn(prompt[:at], _written(prompt[at]), is_last, is_last and _is_truncated(row))
        for at, is_last in zip(earlier, ends, strict=True)
    ]
    if not (turns or replies) or not (is_asked or row.keys() & {"response", "choices"}):
        raise SafeDecodeError(_SHAPES)
    return turns + [LoggedTurn(prompt, reply, True, is_truncated) for reply, is_truncated in replies]


def _body(value: Any) -> Any:
    """A log may keep a request or a response in an envelope, and as JSON text."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            parsed = json.loads(value)
            value = parsed if isinstance(parsed, dict) and parsed.keys() & {"choices", "messages", "prompt"} else value
    return _body(value["body"]) if isinstance(value, dict) and isinstance(value.get("body"), dict | str) else value


def _replies(row: Mapping[str, Any]) -> Iterator[tuple[str, bool]]:
    key = next((key for key in _REPLY_KEYS if row.get(key) is not None), None)
    value: Any = key and (_body(row[key]) if key == "response" else row[key])
    if isinstance(value, str):
        yield value, _is_truncated(row)
    elif isinstance(value, dict) and value.keys() & {"content", "tool_calls"}:
        yield _written(value), _is_truncated(row) or _is_truncated(value)
    elif key:
        choices = value if key == "choices" else [value]
        found = [each for choice in choices if isinstance(choice, dict) for each in _replies(choice)]
        yield from found or refuse(key, "text, a message or a response with choices", value)


def _written(message: Mapping[str, Any]) -> str:
    """Much as a model wrote it. Arguments stay as they were logged, since those of a loop are often cut."""
    reasoning = next(filter(None, map(message.get, ("reasoning_content", "reasoning", "thinking"))), None)
    parts = [f"<think>\n{reasoning}\n</think>\n" if reasoning else "", content_text(message.get("content"))]
    for call in message.get("tool_calls") or filter(None, [message.get("function_call")]):
        function = call.get("function", call)
        name = json.dumps(function.get("name"))
        given = function.get("arguments", {})
        arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        ending = "}\n</tool_call>" if arguments.rstrip().endswith("}") else ""
        parts.append(f'<tool_call>\n{{"name": {name}, "arguments": {arguments}{ending}')
    return "\n".join(filter(None, parts))


def _is_truncated(row: Mapping[str, Any]) -> bool:
    """As batch and OpenAI, Anthropic or Ollama say it."""
    reasons = (str(row.get(key)).lower() for key in ("finish_reason", "stop_reason", "done_reason"))
    return row.get("truncated") is True or any(reason in ("length", "max_tokens") for reason in reasons)
