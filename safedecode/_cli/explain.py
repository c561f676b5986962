"""`safedecode explain`: what the policy did to each token of a reply."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from safedecode._cli.flags import JsonFlag, PromptArgument, check_writable, with_model_flags
from safedecode._cli.messages import json_line, read_prompt, say
from safedecode._cli.settings import Settings
from safedecode._errors import SafeDecodeError
from safedecode._text_files import read_text

_Html = Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Also write the explanation as a page.")]
_Reply = Annotated[str | None, typer.Option("--reply", metavar="TEXT", help="Explain this reply, not a new one.")]
_ReplyFile = Annotated[Path | None, typer.Option("--reply-file", metavar="FILE", help="The same, from a file.")]
_All = Annotated[bool, typer.Option("--all", help="List every token, not only those to which something happened.")]


@with_model_flags
def explain(
    prompt: PromptArgument,
    html: _Html = None,
    reply: _Reply = None,
    reply_file: _ReplyFile = None,
    every_token: _All = False,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Show what was spared, what paid, and where that changed the reply."""
    settings = Settings.read(flags)
    conversation = settings.conversation(read_prompt(prompt))
    if reply_file and reply is not None:
        raise SafeDecodeError("give --reply or --reply-file, not both")
    reply = read_text(reply_file).removesuffix("\n") if reply_file else reply
    if reply == "":
        raise SafeDecodeError("the reply is empty")
    if html:
        check_writable(html)

    from safedecode._cli.model import Model, result_data
    from safedecode._report import record

    model, options = Model(settings, conversation), settings.options
    if reply is not None:
        options["max_new_tokens"] = flags["max_new_tokens"]
    with model.running(settings.decoding.get("seed")):
        explanation = record.explain(model.network, model.tokenizer, conversation, reply, **options)
    if html:
        explanation.save_html(html)
    if as_json:
        tokens = [asdict(token, dict_factory=_finite) for token in explanation.tokens]
        print(json_line(result_data(explanation.result) | {"summary": explanation.summary, "tokens": tokens}))
    else:
        explanation.show(every_token=every_token)
    if html:
        say(f"wrote {html}")


def _finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON has no number for what a banned token paid."""
    return {
        name: str(value) if isinstance(value, float) and not math.isfinite(value) else value for name, value in fields
    }
