"""`safedecode generate`: one reply, printed as it is written."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from safedecode._cli.flags import JsonFlag, PromptArgument, with_model_flags
from safedecode._cli.messages import FAILED, json_line, read_prompt, result_data, say
from safedecode._cli.settings import Settings
from safedecode._report.steps import change_text
from safedecode._report.text import visible

if TYPE_CHECKING:
    from safedecode._api.result import Result
    from safedecode._cli.model import Model


@with_model_flags
def generate(prompt: PromptArgument, as_json: JsonFlag = False, **flags: Any) -> int:
    """Answer a prompt, streaming the reply."""
    settings = Settings.read(flags, gives_json=as_json)
    conversation = settings.conversation(read_prompt(prompt))

    import safedecode
    from safedecode._cli.model import Model

    model = Model(settings, conversation)
    configured = getattr(getattr(model.network, "generation_config", None), "num_beams", None)
    beams = settings.decoding.get("num_beams") or configured or 1
    # Beams have no reply until they end, and text that may yet be refused or asked for again must not reach a pipe.
    may_retry = settings.guide.get("retry_overruled", "schema" in settings.guide)
    waits = as_json or beams > 1 or settings.guide.get("on_budget") == "raise" or may_retry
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
    import safedecode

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
    if result.attempts > 1:
        say("the model was asked a second time, with word of how some values are written")
    if result.changes:
        closed = "closed early; " * (result.finish_reason == "closed")
        say(f"warning: {closed}these values are not the model's own: {', '.join(map(change_text, result.changes))}")
    if result.finish_reason == "length":
        say("the reply was cut off at --max-new-tokens")
    if result.valid is False:
        say(f"error: the reply does not match the schema or tools: {result.error}")
        return FAILED
    return 0
