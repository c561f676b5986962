"""`explain`: runs a generation with a step that also takes notes. Nothing else ever runs that step."""

import bisect
from collections import Counter
from collections.abc import Iterator, Mapping
from collections.abc import Sequence as Series
from dataclasses import replace
from typing import Any, Unpack

import torch

from safedecode._base.errors import PolicyError, SafeDecodeError
from safedecode._chat import Prompt
from safedecode._core.keywords import GenerateKeywords
from safedecode._core.reply import Reply, ReplyDecoder
from safedecode._core.result import Result, read_result
from safedecode._core.rows import Rows
from safedecode._hosts.transformers.call import Call
from safedecode._hosts.transformers.prepare import one_by_one, prepare
from safedecode._hosts.transformers.prompts import Messages, encode
from safedecode._hosts.transformers.rewinding import run_rewinding
from safedecode._hosts.transformers.step import Dictation, Step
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
    call = prepare(model, tokenizer, [prompt], options)
    recorder = None if call.settings.branches else _Recorder(call.step().groups)
    (written,) = run_rewinding(call, recorder).replies
    tokens = written.ids
    if recorder is None or written.start.discarded:
        # The steps of beams, drafts and a rewind are not the reply's tokens one by one, so it is written once more.
        recorder = _Recorder([Rows(lambda _: written.start, None)], normalises=call.settings.has_beams)
        _dictate(prepare(model, tokenizer, [prompt], one_by_one(options)), recorder, tokens)
    return _explanation(prompt, recorder, tokens, read_result(written))


def _explain_given(
    model: Any, tokenizer: Any, prompt: Any, tokens: list[int], options: Mapping[str, Any]
) -> Explanation:
    # With no budget given, the reply is read as one that had room to spare.
    budget = options.get("max_new_tokens") or len(tokens) + DEFAULT_MAX_NEW_TOKENS
    if budget < len(tokens):
        raise PolicyError(f"the reply has {len(tokens)} tokens, but max_new_tokens is {budget}")
    call = prepare(model, tokenizer, [prompt], one_by_one(options) | {"max_new_tokens": budget})
    endings = call.settings.eos_ids
    if not endings.isdisjoint(tokens[:-1]):
        raise SafeDecodeError("the reply goes on after an end-of-sequence token")
    if call.requests[0].is_guided and endings and tokens[-1] not in endings and len(tokens) < budget:
        tokens = [*tokens, min(endings)]  # or a number at the end would count as cut short
    recorder = _Recorder(call.step().groups)
    return _explanation(prompt, recorder, tokens, read_result(_dictate(call, recorder, tokens)))


def _tokens_of(reply: Any, model: Any, tokenizer: Any, prompt: Any) -> list[int]:
    vocabulary = Vocabulary.of(tokenizer)
    if not isinstance(reply, str):
        tokens = reply.tolist() if hasattr(reply, "tolist") else reply
        if not isinstance(tokens, list | tuple) or not all(type(t) is int and 0 <= t < len(vocabulary) for t in tokens):
            raise SafeDecodeError(f"a reply must be text, or a list of token ids below {len(vocabulary)}")
    elif model.config.is_encoder_decoder or not Prompt(vocabulary, encode(tokenizer, prompt)).open_end:
        tokens = vocabulary.encode(reply)
    else:  # in mid-text, SentencePiece must not put a space in front
        tokens = vocabulary.spell(reply) or vocabulary.encode(reply)
    if not tokens:
        raise SafeDecodeError("the reply is empty")
    return list(tokens)


class _Recorder(Step):
    """A call's own step, taking notes."""

    def __init__(self, groups: list[Rows], *, normalises: bool = False) -> None:
        super().__init__(groups)
        self.tokens: list[Token] = []
        self._normalises = normalises  # beam search hands its processors log-probabilities
        self._seen: Counter[int] = Counter()
        self._moment: Moment | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._moment:
            self.note(int(input_ids[0, -1]))
        before = scores.log_softmax(-1) if self._normalises else scores
        after = super().__call__(input_ids, before)
        if self._moment is None:
            self._decoder = ReplyDecoder(self.sequences[0])
        self._moment = Moment(self.sequences[0], before[0], after[0])
        return after

    def note(self, token: int) -> None:
        """Describe the token that came of the last step, before the sequence moves on."""
        assert self._moment, "a token follows a step"
        self.tokens.append(self._moment.describe(token, self._decoder.decode(token), self._seen[token]))
        self._seen[token] += 1


def _dictate(call: Call, recorder: _Recorder, tokens: list[int]) -> Reply:
    def is_written(input_ids: torch.Tensor, scores: Any) -> bool:
        return len(recorder.tokens) + 1 == len(tokens)

    return call.run(recorder, processors=[Dictation([tokens])], criteria=[is_written]).replies[0]


def _explanation(prompt: Any, recorder: _Recorder, tokens: list[int], result: Result) -> Explanation:
    if len(recorder.tokens) < len(tokens):  # no step follows the last token
        recorder.note(tokens[-1])
    return Explanation(_prompt_text(prompt), result, tuple(_settled(recorder.tokens[: len(tokens)], result)))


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
