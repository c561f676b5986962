"""`safedecode compare`: one prompt and seed under no penalty, transformers' penalty and ours."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from safedecode._cli.flags import JsonFlag, PromptArgument, with_model_flags
from safedecode._cli.messages import json_line, read_prompt
from safedecode._cli.settings import Settings
from safedecode._policy import PENALTIES, Policy, merge, to_data
from safedecode._report.comparison import Reply, comparison_view, json_verdict, parting
from safedecode._report.text import console

if TYPE_CHECKING:
    from safedecode._cli.model import Model

USUAL_PENALTY = 1.2
_UNTOUCHED = Policy(repetition_penalty=1.0, no_repeat_ngram_size=0, loop_guard=False)


@with_model_flags
def compare(prompt: PromptArgument, as_json: JsonFlag = False, **flags: Any) -> None:
    """Show the replies under no penalty, transformers' penalty and safedecode, side by side."""
    settings = Settings.read(flags)
    conversation = settings.conversation(read_prompt(prompt))

    from safedecode._cli.model import Model, result_data

    model, replies = Model(settings, conversation), []
    for name, described, options in _contestants(settings.policy):
        with console(stderr=True).status(f"Answering with {name}"):
            replies.append(Reply(name, described, *_answer(model, settings, conversation, options)))
    if not as_json:
        console().print(comparison_view(replies))
        return
    listed = [
        {"name": reply.name, "options": reply.options, "json_parses": json_verdict(reply.result)[0]}
        | result_data(reply.result)
        for reply in replies
    ]
    partings = [
        {"between": [one.name, other.name], "token": parting(one, other)}
        for one, other in itertools.combinations(replies, 2)
    ]
    print(json_line({"replies": listed, "partings": partings}))


def _contestants(policy: Policy) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Each one's name, its options as they are shown, and its keywords. A schema binds all three."""
    from transformers import NoRepeatNGramLogitsProcessor, RepetitionPenaltyLogitsProcessor

    if not policy.options.keys() & PENALTIES:
        policy = merge(policy, Policy(repetition_penalty=USUAL_PENALTY))
    yield "no penalty", {}, {"policy": _UNTOUCHED}

    theirs: dict[str, Any] = {"repetition_penalty": policy.repetition_penalty or USUAL_PENALTY}
    processors: list[Any] = [RepetitionPenaltyLogitsProcessor(theirs["repetition_penalty"])]
    if policy.no_repeat_ngram_size:
        theirs["no_repeat_ngram_size"] = policy.no_repeat_ngram_size
        processors.append(NoRepeatNGramLogitsProcessor(policy.no_repeat_ngram_size))
    yield "transformers", theirs, {"policy": _UNTOUCHED, "logits_processor": processors}

    yield "safedecode", to_data(policy), {"policy": policy}


def _answer(model: Model, settings: Settings, prompt: Any, options: dict[str, Any]) -> tuple[Any, list[int], list[str]]:
    from safedecode._result import ReplyDecoder, own_tokens, read_result

    call = model.prepare([prompt], settings.options | options)
    with model.running(settings.decoding.get("seed", 0)):
        start, tokens = next(call.replies(call.run()))
    written = own_tokens(start, tokens)[0]
    return read_result(start, tokens), written, list(map(ReplyDecoder(start).decode, written))
