"""`explain`: runs a generation with an observer that takes notes."""

import bisect
from collections import Counter
from collections.abc import Iterator
from collections.abc import Sequence as Series
from dataclasses import replace
from typing import Any, Unpack

from safedecode._api.answering import Answer, Batch, host_of
from safedecode._api.prompts import Messages, encode
from safedecode._api.result import Result
from safedecode._base.errors import PolicyError, SafeDecodeError
from safedecode._chat import Prompt
from safedecode._core.host import Keywords
from safedecode._core.keywords import GenerateKeywords
from safedecode._core.reply import ReplyDecoder
from safedecode._core.sequence import Sequence
from safedecode._hosts.scores import Scores
from safedecode._policy.presets import DEFAULT_MAX_NEW_TOKENS
from safedecode._report.explanation import Explanation
from safedecode._report.moment import Moment
from safedecode._report.steps import Token
from safedecode._vocabulary import Vocabulary


def explain(
    model: Any,
    tokenizer: Any,
    prompt: str | Messages,
    reply: str | Series[int] | None = None,
    *,
    schema: object = ...,
    **keywords: Unpack[GenerateKeywords],
) -> Explanation:
    """What the policy did to each token of a new reply, or would have done to `reply` (text or token ids).

    Takes one prompt, and the keywords of `safedecode.generate`.
    """
    options = {**keywords} if schema is ... else {**keywords, "schema": schema}
    if reply is not None:
        return _explain_given(model, tokenizer, prompt, _tokens_of(reply, model, tokenizer, prompt), options)
    batch, recorder = Batch(host_of(model, tokenizer), [prompt], options), _Recorder()
    batch.jobs = [replace(batch.jobs[0], observer=recorder)]
    (answer,) = batch.answer()
    if answer.job.observer is None or answer.result.discarded or not recorder.has_begun:
        # The steps of beams, drafts, a rewind or a first attempt are not this reply's, so it is written once more.
        again = replace(
            answer.job, observer=(recorder := _Recorder()), script=answer.reply.ids, start=answer.reply.start
        )
        batch.host.decode([again], batch.keywords, None)
    return recorder.explanation(prompt, answer)


def _explain_given(model: Any, tokenizer: Any, prompt: Any, tokens: list[int], options: Keywords) -> Explanation:
    # With no budget given, the reply is read as one that had room to spare.
    budget = options.get("max_new_tokens") or len(tokens) + DEFAULT_MAX_NEW_TOKENS
    if budget < len(tokens):
        raise PolicyError(f"the reply has {len(tokens)} tokens, but max_new_tokens is {budget}")
    unstopped = {name: value for name, value in options.items() if name != "stop"}
    batch, recorder = Batch(host_of(model, tokenizer), [prompt], unstopped | {"max_new_tokens": budget}), _Recorder()
    endings = batch.host.eos_ids(batch.keywords)
    if not endings.isdisjoint(tokens[:-1]):
        raise SafeDecodeError("the reply goes on after an end-of-sequence token")
    if batch.jobs[0].request.is_guided and endings and tokens[-1] not in endings and len(tokens) < budget:
        tokens = [*tokens, min(endings)]  # or a number at the end would count as cut short
    batch.jobs = [replace(batch.jobs[0], observer=recorder, script=tokens)]
    return recorder.explanation(prompt, batch.answer()[0])


def _tokens_of(reply: Any, model: Any, tokenizer: Any, prompt: Any) -> list[int]:
    vocabulary = Vocabulary.of(tokenizer)
    if not isinstance(reply, str):
        tokens = reply.tolist() if hasattr(reply, "tolist") else reply
        if not isinstance(tokens, list | tuple) or not all(type(t) is int and 0 <= t < len(vocabulary) for t in tokens):
            raise SafeDecodeError(f"a reply must be text, or a list of token ids below {len(vocabulary)}")
    elif (
        getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        or not Prompt(vocabulary, encode(tokenizer, prompt)).open_end
    ):
        tokens = vocabulary.encode(reply)
    else:  # in mid-text, SentencePiece must not put a space in front
        tokens = vocabulary.spell(reply) or vocabulary.encode(reply)
    if not tokens:
        raise SafeDecodeError("the reply is empty")
    return list(tokens)


class _Recorder:
    """An observer. A step's token is known only at the next step, and the last one's only from the reply."""

    def __init__(self) -> None:
        self.has_begun = False
        self._tokens: list[Token] = []
        self._seen: Counter[int] = Counter()

    def __call__(self, sequence: Sequence, last: int | None, before: Scores, after: Scores) -> None:
        if last is None:
            self.has_begun, self._decoder = True, ReplyDecoder(sequence)
        else:
            self._note(last)
        self._moment = Moment(sequence.fork(), before, after)

    def explanation(self, prompt: Any, answer: Answer) -> Explanation:
        ids, result = answer.reply.ids, answer.result
        if len(self._tokens) < len(ids):
            self._note(ids[-1])
        return Explanation(_prompt_text(prompt), result, tuple(_settled(self._tokens[: len(ids)], result)))

    def _note(self, token: int) -> None:
        self._tokens.append(self._moment.describe(token, self._decoder.decode(token), self._seen[token]))
        self._seen[token] += 1


def _settled(tokens: list[Token], result: Result) -> Iterator[Token]:
    """The tokens with the modes of the finished reply: a fence's first backticks were still prose when written."""
    starts, offset = [span.start for span in result.spans], 0
    last = max((at for at, token in enumerate(tokens) if token.text or token.role != "special"), default=None)
    for at, token in enumerate(tokens):
        # The last may have left a character unfinished, and a stop text is no part of the reply.
        text = result.text[offset : None if at == last else offset + len(token.text)]
        first_sign = offset + (len(text) - len(text.lstrip()) if text.strip() else 0)
        mode = result.spans[bisect.bisect_right(starts, first_sign) - 1].mode if starts else token.mode
        yield replace(token, text=text, mode=mode)
        offset += len(text)


def _prompt_text(prompt: Any) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(
        f"{message['role']}: {message.get('content') or message.get('tool_calls', '')}" for message in prompt
    )
