"""`safedecode explain`: what the policy did to each token of a reply."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from safedecode._base.errors import SafeDecodeError
from safedecode._base.text_files import read_text
from safedecode._chat import MAX_PROMPT_LENGTH
from safedecode._cli.flags import JsonFlag, PromptArgument, check_writable, with_model_flags
from safedecode._cli.messages import json_line, read_prompt, result_data, say
from safedecode._cli.settings import Settings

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
    settings = Settings.read(flags, gives_json=as_json)
    conversation = settings.conversation(read_prompt(prompt))
    if reply_file and reply is not None:
        raise SafeDecodeError("give --reply or --reply-file, not both")
    reply = read_text(reply_file, limit=MAX_PROMPT_LENGTH).removesuffix("\n") if reply_file else reply
    if reply == "":
        raise SafeDecodeError("the reply is empty")
    if html:
        check_writable(html, *filter(None, [reply_file]))

    from safedecode._cli.model import Model
    from safedecode._report import record

    model, options = Model(settings, conversation), settings.options
    if reply is not None:
        options["max_new_tokens"] = flags["max_new_tokens"]
    with model.running():
        explanation = record.explain(model.network, model.tokenizer, conversation, reply, **options)
    if html:
        explanation.save_html(html)
    if as_json:
        tokens = [asdict(token) for token in explanation.tokens]
        print(json_line(result_data(explanation.result) | {"summary": explanation.summary, "tokens": tokens}))
    else:
        explanation.show(every_token=every_token)
    if html:
        say(f"wrote {html}")
