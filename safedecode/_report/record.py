"""`explain`: runs a generation with a step that also takes notes. Nothing else ever runs that step."""

import bisect
from collections import Counter
from collections.abc import Iterator, Mapping
from collections.abc import Sequence as Series
from dataclasses import replace
from typing import Any

import torch

from safedecode._chat import Prompt
from safedecode._errors import PolicyError, SafeDecodeError
from safedecode._hosts.transformers.call import Call
from safedecode._hosts.transformers.generate import Messages, encode, prepare
from safedecode._hosts.transformers.processor import Step
from safedecode._policy.presets import DEFAULT_MAX_NEW_TOKENS
from safedecode._report.explanation import Explanation
from safedecode._report.moment import Moment
from safedecode._report.steps import Token
from safedecode._request import token_ids
from safedecode._result import ReplyDecoder, Result, own_tokens, read_result
from safedecode._sequence import Sequence
from safedecode._vocabulary import Vocabulary

# Ways of decoding whose steps are not the reply's tokens one by one. Their reply is explained afterwards.
_BRANCHING = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit")


def explain(
    model: Any, tokenizer: Any, prompt: str | Messages, reply: str | Series[int] | None = None, **options: Any
) -> Explanation:
    """What the policy did to each token of a new reply, or would have done to `reply` (text or token ids).

    Takes one prompt, and the keywords of `safedecode.generate`.
    """
    if reply is not None:
        return _explain_given(model, tokenizer, prompt, _tokens_of(reply, model, tokenizer, prompt), options)
    call = prepare(model, tokenizer, [prompt], options)
    if (call.setting("num_return_sequences") or 1) > 1:
        raise PolicyError("num_return_sequences must be 1: an explanation is of one reply")
    has_beams = (call.setting("num_beams") or 1) > 1
    if not has_beams and all(call.setting(name) is None for name in _BRANCHING):
        return _record(call, _Recorder(call), prompt)
    start, tokens = next(call.replies(call.run()))
    written, has_ended = own_tokens(start, tokens)
    again = prepare(model, tokenizer, [prompt], _one_by_one(options))
    recorder = _Recorder(again, tokens[: len(written) + has_ended], normalises=has_beams)
    return _record(again, recorder, prompt, read_result(start, tokens))


def _explain_given(model: Any, tokenizer: Any, prompt: Any, tokens: list[int], options: dict[str, Any]) -> Explanation:
    # With no budget given, the reply is read as one that had room to spare.
    budget = options.get("max_new_tokens") or len(tokens) + DEFAULT_MAX_NEW_TOKENS
    if budget < len(tokens):
        raise PolicyError(f"the reply has {len(tokens)} tokens, but max_new_tokens is {budget}")
    call = prepare(model, tokenizer, [prompt], _one_by_one(options) | {"max_new_tokens": budget})
    endings = token_ids("eos_token_id", call.setting("eos_token_id"))
    if not endings.isdisjoint(tokens[:-1]):
        raise SafeDecodeError("the reply goes on after an end-of-sequence token")
    if call.is_guided and endings and tokens[-1] not in endings and len(tokens) < budget:
        tokens = [*tokens, min(endings)]  # or a number at the end would count as cut short
    return _record(call, _Recorder(call, tokens), prompt)


def _one_by_one(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options under which `generate` can take dictation."""
    dropped = (*_BRANCHING, "streamer", "stop_strings", "stopping_criteria", "max_time")
    kept = {name: value for name, value in options.items() if name not in dropped}
    return kept | {"num_beams": 1, "num_return_sequences": 1, "do_sample": False, "prompt_lookup_num_tokens": None}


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


class _Dictated(Exception):
    """Ends `generate` at the step of a given reply's last token."""


class _Recorder(Step):
    """The call's own step, taking notes. With a `script`, it makes the model write that instead of its choice."""

    def __init__(self, call: Call, script: list[int] | None = None, *, normalises: bool = False) -> None:
        super().__init__(call.step.groups)
        self.script = script
        self.tokens: list[Token] = []
        self._normalises = normalises  # beam search hands its processors log-probabilities
        self._seen: Counter[int] = Counter()
        self._moment: Moment | None = None

    def follow(self, input_ids: torch.Tensor, scores: torch.Tensor) -> list[Sequence]:
        (self._sequence,) = sequences = super().follow(input_ids, scores)
        if not self.tokens:
            self.start = self._sequence.fork()
            self._decoder = ReplyDecoder(self.start)
        return sequences

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._moment:
            self.note(int(input_ids[0, -1]))
        before = scores.log_softmax(-1) if self._normalises else scores
        after = super().__call__(input_ids, before)
        self._moment = Moment(self._sequence, before[0], after[0])
        if self.script is None:
            return after
        token = self.script[len(self.tokens)]
        if token >= after.shape[1]:
            raise SafeDecodeError(f"the reply holds token {token}, for which this model has no score")
        if len(self.tokens) + 1 == len(self.script):
            raise _Dictated
        dictated = torch.full_like(after, -torch.inf)
        dictated[0, token] = 0
        return dictated

    def note(self, token: int) -> None:
        """Describe the token that came of the last step, before the sequence moves on."""
        assert self._moment, "a token follows a step"
        self.tokens.append(self._moment.describe(token, self._decoder.decode(token), self._seen[token]))
        self._seen[token] += 1


def _record(call: Call, recorder: _Recorder, prompt: Any, result: Result | None = None) -> Explanation:
    call.step = recorder
    try:
        tokens = next(call.replies(call.run()))[1]
    except _Dictated:
        tokens = recorder.script or []
    if len(recorder.tokens) < len(tokens):  # no step follows the last token
        recorder.note(tokens[-1])
    result = result or read_result(recorder.start, tokens)
    return Explanation(_prompt_text(prompt), result, tuple(_settled(recorder.tokens[: len(tokens)], result)))


def _settled(tokens: list[Token], result: Result) -> Iterator[Token]:
    """The tokens with the modes of the finished reply: a fence's first backticks were still prose when written."""
    starts, offset = [span.start for span in result.spans], 0
    last = max((at for at, token in enumerate(tokens) if token.text or token.role != "special"), default=None)
    for at, token in enumerate(tokens):
        text = result.text[offset:] if at == last else token.text  # with a character that was left unfinished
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
