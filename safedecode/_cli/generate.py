"""The commands for one text: `generate`, `explain` and `classify`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

import safedecode
from safedecode._api.result import Result
from safedecode._base import SafeDecodeError
from safedecode._base.text_files import read_text
from safedecode._chat import MAX_PROMPT_LENGTH
from safedecode._report.explanation import change_text
from safedecode._report.text import MODE_STYLES, console, quoted, visible
from .flags import JsonFlag, PromptArgument, check_writable, with_model_flags
from .messages import FAILED, input_path, json_line, read_prompt, result_data, say
from .model import Model
from .settings import Settings


@with_model_flags
def generate(prompt: PromptArgument, as_json: JsonFlag = False, **flags: Any) -> int:
    """Answer a prompt, streaming the reply."""
    settings = Settings.read(flags, gives_json=as_json)
    conversation = settings.conversation(read_prompt(prompt))

    model = Model(settings, conversation, answers_once=True)
    configured = getattr(getattr(model.network, "generation_config", None), "num_beams", None)
    beams = settings.options.get("num_beams") or configured or 1
    # Beams have no reply until they end, and text that may yet be refused must not reach a pipe.
    waits = as_json or beams > 1 or settings.guide.get("on_budget") == "raise"
    with model.running():
        if waits:
            result = safedecode.generate(model.network, model.tokenizer, conversation, **settings.options)
        else:
            result = _streamed(model, conversation, settings)
    if as_json:
        print(json_line(result_data(result)))
    else:
        _write((result.text if waits else "") + ("" if result.text.endswith("\n") else "\n"))
    return _report(result)


def _streamed(model: Model, conversation: Any, settings: Settings) -> Result:
    for event in safedecode.stream(model.network, model.tokenizer, conversation, **settings.options):
        _write(event.text)
    assert event.result, "the last event has it"
    return event.result


def _write(text: str) -> None:
    print(visible(text, keep="\n\t" if sys.stdout.isatty() else "\n\t\r"), end="", flush=True)


def _report(result: Result) -> int:
    """Say on standard error what we did to the reply and how it fell short, and return the exit status."""
    if result.discarded:
        say(f"the loop guard rewound {len(result.discarded):,} characters of a loop")
    elif result.loops:
        say(f"the loop guard led the reply out of a loop, from character {result.loops[0].start:,} on")
    if result.ungrounded:
        say(f"warning: the prompt does not hold these values: {', '.join(map(quoted, result.ungrounded))}")
    if result.changes:
        closed = "closed early; " if result.finish_reason == "closed" else ""
        say(f"warning: {closed}these values are not the model's own: {', '.join(map(change_text, result.changes))}")
    for call in result.withheld_tool_calls:
        say(f"warning: a call of {call.name} is withheld: do not run it")
    if result.finish_reason == "length":
        say("the reply was cut off at --max-new-tokens")
    if result.valid is False:
        say(f"error: the reply does not match the schema or tools: {result.error}")
        return FAILED
    return 0


@with_model_flags
def explain(
    prompt: PromptArgument,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the explanation as a page.")] = None,
    reply: Annotated[str | None, typer.Option(metavar="TEXT", help="Explain this reply, not a new one.")] = None,
    reply_file: Annotated[Path | None, typer.Option(metavar="FILE", help="The same, from a file.")] = None,
    every_token: Annotated[bool, typer.Option("--all", help="List every token, even those left alone.")] = False,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Show what was protected, what was penalised, and where that changed the reply."""
    settings = Settings.read(flags, gives_json=as_json)
    conversation = settings.conversation(read_prompt(prompt))
    if reply_file and reply is not None:
        raise SafeDecodeError("give --reply or --reply-file, not both")
    reply = read_text(reply_file, limit=MAX_PROMPT_LENGTH).removesuffix("\n") if reply_file else reply
    if reply == "":
        raise SafeDecodeError("the reply is empty")
    if html:
        check_writable(html, *filter(None, [reply_file]))

    model = Model(settings, conversation)
    options = settings.options
    if reply is not None:
        options["max_new_tokens"] = flags["max_new_tokens"]
    with model.running():
        explanation = safedecode.explain(model.network, model.tokenizer, conversation, reply, **options)
    if html:
        explanation.save_html(html)
    if as_json:
        tokens = [asdict(token) for token in explanation.tokens]
        print(json_line(result_data(explanation.result) | {"summary": explanation.summary, "tokens": tokens}))
    else:
        explanation.show(every_token=every_token)
    if html:
        say(f"wrote {html}")


def classify(
    file: Annotated[str, typer.Argument(metavar="FILE", help="The text; - or nothing reads standard input.")] = "-",
    as_json: JsonFlag = False,
) -> None:
    """Split a text into prose, code and JSON."""
    text = read_text(input_path(file))
    spans = safedecode.classify(text)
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
