"""`safedecode generate`: one reply, printed as it is written."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from safedecode._cli.flags import JsonFlag, PromptArgument, with_model_flags
from safedecode._cli.messages import FAILED, json_line, read_prompt, say
from safedecode._cli.settings import Settings
from safedecode._report.text import visible

if TYPE_CHECKING:
    from safedecode._hosts.transformers.call import Call
    from safedecode._result import ReplyDecoder, Result


@with_model_flags
def generate(prompt: PromptArgument, as_json: JsonFlag = False, **flags: Any) -> int:
    """Answer a prompt, streaming the reply."""
    settings = Settings.read(flags)
    conversation = settings.conversation(read_prompt(prompt))

    from safedecode._cli.model import Model, result_data
    from safedecode._result import read_result

    model, streamer = Model(settings, conversation), _Streamer()
    beams = settings.decoding.get("num_beams") or model.network.generation_config.num_beams or 1
    # Beams have no reply until they end, and a document that may yet be refused must not reach a pipe.
    streams = not as_json and beams == 1 and settings.schema_options.get("on_budget") != "raise"
    call = streamer.call = model.prepare([conversation], settings.options | ({"streamer": streamer} if streams else {}))
    with model.running(settings.decoding.get("seed")):
        result = read_result(*next(call.replies(call.run())))
    if as_json:
        print(json_line(result_data(result)))
    else:
        _write(result.text[streamer.length :] + ("" if result.text.endswith("\n") else "\n"))
    return report_ending(result)


def report_ending(result: Result) -> int:
    """Say on standard error how the reply fell short, if it did, and return the exit status."""
    if result.finish_reason == "closed":
        say(f"warning: closed to fit --max-new-tokens; these values are not the model's own: {result.forced}")
    elif result.finish_reason == "length":
        say("the reply was cut off at --max-new-tokens")
    if result.valid is False:
        say(f"error: the reply does not match the schema: {result.error}")
        return FAILED
    return 0


def _write(text: str) -> None:
    print(visible(text, keep="\n\t" if sys.stdout.isatty() else "\n\t\r"), end="", flush=True)


class _Streamer:
    """transformers calls `put` with the prompt, and then with each new token."""

    call: Call

    def __init__(self) -> None:
        self.length = 0  # of the text written so far
        self._prompt: Any = None
        self._decoder: ReplyDecoder | None = None

    def put(self, tokens: Any) -> None:
        from safedecode._result import ReplyDecoder

        if self._prompt is None:
            self._prompt = tokens
            return
        self._decoder = self._decoder or ReplyDecoder(next(self.call.replies(self._prompt))[0])
        text = "".join(map(self._decoder.decode, tokens.flatten().tolist()))
        self.length += len(text)
        _write(text)

    def end(self) -> None:
        """A character left unfinished is written with the rest of the result."""
