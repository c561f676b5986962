"""`explain`: runs a generation with an observer, which describes each step from its scores before and after."""

import bisect
import copy
import math
from collections import Counter, abc
from dataclasses import asdict, replace
from typing import Any, Unpack

import numpy as np

from safedecode._api.answering import Answer, Batch, host_of
from safedecode._api.prompts import Messages, encode
from safedecode._api.result import Result
from safedecode._base import Adjustment, PolicyError, SafeDecodeError
from safedecode._chat import Prompt
from safedecode._chat.messages import MEDIA, parts_of, read_message
from safedecode._core import GenerateKeywords, Keywords, ReplyDecoder, Sequence
from safedecode._hosts.scores import Scores, adjust_row, log_softmax
from safedecode._policy.policy import DEFAULT_MAX_NEW_TOKENS
from safedecode._vocabulary import Vocabulary
from .explanation import Candidate, Explanation, Mark, Token, Treatment, amount

ALTERNATIVES = 5
_SMALLEST_MOVE = 5e-4  # in probability
_WHY_PROTECTED = {
    "special": "a control token",
    "number": "a number",
    "syntax": "syntax",
    "schema": "fixed by the schema",
    "key": "a key",
    "code": "code",
    "word_piece": "the rest of a word already begun",
    "stopword": "a function word",
    "name": "a name or rare term from the prompt",
    "copy": "copied from the prompt",
    "working": "a step or a term of working",
    "label": "a short value that repeats as data",
}


class Moment:
    """One step. `sequence` must not have accepted the step's token yet."""

    def __init__(self, sequence: Sequence, before: Scores, after: Scores) -> None:
        self._sequence = sequence
        self._before = before.copy()
        self._after = after.copy()
        with np.errstate(invalid="ignore"):  # another processor may have left no token
            self._odds_before, self._odds_after = (np.nan_to_num(np.exp(log_softmax(row))) for row in (before, after))

    def describe(self, token: int, text: str, seen: int) -> Token:
        sequence = self._sequence
        chosen = self._candidate(token, sequence.role(token))
        verdict, reason = self._judge(chosen)
        favourite = int(self._before.argmax())
        is_displaced = favourite != token and bool(self._after[favourite] < self._after.max())
        return Token(
            **asdict(chosen),
            text=text,
            mode=sequence.reader.mode,
            seen=seen,
            verdict=verdict,
            reason=reason,
            marks=self._marks(favourite),
            displaced=self._candidate(favourite) if is_displaced else None,
            alternatives=self._alternatives(token),
        )

    def _candidate(self, token: int, role: str | None = None) -> Candidate:
        sequence = self._sequence
        before = float(self._before[token])
        after = float(self._after[token])
        return Candidate(
            id=token,
            piece=self._sequence.rules.vocabulary.piece(token).decode(errors="backslashreplace"),
            role=role or sequence.role(token),
            count=sequence.penalties.count(token),
            before=float(self._odds_before[token]),
            after=float(self._odds_after[token]),
            paid=before - after if math.isfinite(before) else 0.0,
        )

    def _alternatives(self, token: int) -> tuple[Candidate, ...]:
        moves = np.abs(self._odds_after - self._odds_before)
        moves[token] = 0
        moved = np.flatnonzero(moves >= _SMALLEST_MOVE)
        return tuple(map(self._candidate, moved[np.argsort(-moves[moved])[:ALTERNATIVES]].tolist()))

    def _judge(self, token: Candidate) -> tuple[Treatment, str]:
        sequence = self._sequence
        rules = sequence.rules.penalties.modes[sequence.reader.mode]
        share = sequence.penalties.share(token.id)
        verdict: Treatment
        if not share and token.role in rules.protect:
            verdict = "spared"
            reason = f"protected: {_WHY_PROTECTED.get(token.role, token.role)}"
        elif not share:
            verdict = "exempt"
            reason = "protected: listed in exempt"
        elif not rules.penalises:
            verdict = "free"
            reason = "no penalty is set here"
        elif not token.count:
            verdict = "free"
            reason = "not counted before"
        elif not (token.paid and (rules.penalises_tokens or sequence.penalties.repeats_phrase(token.id))):
            verdict = "free"
            reason = "no penalty at this step"
        else:
            verdict = "paid"
            reason = f"counted {token.count}× before"
            reason += f"; exempt waives {1 - share:.0%}" if share < 1 else ""
            reason += "; listed in penalize" if token.role in rules.protect else ""
        if token.paid:
            loss = f"lost {amount(token.paid)}" if token.paid > 0 else f"gained {amount(-token.paid)}"
            reason = f"{loss}: {reason}" if verdict == "paid" else f"{reason}; {loss} to {self._other_cause(token)}"
        return verdict, reason

    def _other_cause(self, token: Candidate) -> str:
        adjustment = self._sequence.adjustment()
        if token.paid == math.inf and not _allows(adjustment, token.id):
            return "the schema"
        if self._sequence.penalties.repeats_value(token.id, self._sequence.reader):
            return "vary"
        return "the loop guard" if self._sequence.is_pushed or adjustment.guard_mask is not None else "logit_bias"

    def _marks(self, favourite: int) -> tuple[Mark, ...]:
        sequence = self._sequence
        adjustment = self._sequence.adjustment()
        advised = self._before.copy()
        advice = copy.copy(adjustment)
        advice.schema_mask = None
        adjust_row(advised, advice)
        marks: list[Mark] = ["changed"] if advised[favourite] < advised.max() else []
        if sequence.is_pushed or sequence.is_at_rewind:
            marks.append("loop")
        if sequence.guide and adjustment.schema_mask is not None and not _allows(adjustment, int(advised.argmax())):
            # Outside the document, only `answer_tokens` or the budget forces one token, to end the free text.
            task = sequence.task
            reader = sequence.reader
            guide = sequence.guide
            is_forced = adjustment.schema_mask.sum() == 1 and guide.fixed and not reader.document_length
            is_free_text = task.schema_scope == "block" or reader.part != "content"
            is_budget = guide.closing or not (task.schema or task.tools) or (is_forced and is_free_text)
            marks.append("budget" if is_budget else "schema")
        return tuple(marks)


def _allows(adjustment: Adjustment, token: int) -> bool:
    return adjustment.schema_mask is None or bool(adjustment.schema_mask[token : token + 1].any())


def explain(
    model: Any,
    tokenizer: Any,
    prompt: str | Messages,
    reply: str | abc.Sequence[int] | None = None,
    *,
    schema: object = ...,
    **keywords: Unpack[GenerateKeywords],
) -> Explanation:
    """Answers one prompt, and returns a record of what safedecode did to each token of the reply.

    It takes the keywords of `generate`. If `reply` is given, as text or token ids, the model scores that reply and
    writes none of its own, so that two policies can be compared on one text.

        explanation = safedecode.explain(model, tokenizer, "Describe Lisbon.", frequency_penalty=0.5)
        explanation.show()  # in the terminal
        explanation.save_html("explanation.html")

    The explanation's `result` is the `Result`, and its `summary` is a dict of counts. Each of its `tokens` has a
    `verdict`, a `reason` in words, and the token's probability `before` and `after` safedecode's step.
    """
    options = {**keywords} if schema is ... else {**keywords, "schema": schema}
    if reply is not None:
        return _explain_given(model, tokenizer, prompt, _tokens_of(reply, model, tokenizer, prompt), options)
    batch = Batch(host_of(model, tokenizer), [prompt], options)
    recorder = _Recorder()
    batch.jobs = [replace(batch.jobs[0], observer=recorder)]
    (answer,) = batch.answer()
    if answer.result.attempts > 1 or answer.result.discarded or not recorder.has_begun:
        # The steps of beams, drafts, a rewind or a rewritten value are not this reply's, so it is written once more.
        recorder = _Recorder()
        again = replace(answer.job, observer=recorder, script=answer.reply.ids, start=answer.reply.start)
        batch.host.decode([again], batch.decoding, None)
    return recorder.explanation(prompt, answer)


def _explain_given(model: Any, tokenizer: Any, prompt: Any, tokens: list[int], options: Keywords) -> Explanation:
    # With no budget given, the reply is read as one that ended well within it.
    budget = options.get("max_new_tokens") or len(tokens) + DEFAULT_MAX_NEW_TOKENS
    if budget < len(tokens):
        raise PolicyError(f"the reply has {len(tokens)} tokens, but max_new_tokens is {budget}")
    unstopped = {name: value for name, value in options.items() if name != "stop"}
    batch = Batch(host_of(model, tokenizer), [prompt], unstopped | {"max_new_tokens": budget})
    recorder = _Recorder()
    endings = batch.host.eos_ids(batch.decoding)
    if not endings.isdisjoint(tokens[:-1]):
        raise SafeDecodeError("the reply goes on after an end-of-sequence token")
    if batch.jobs[0].request.is_guided and endings and tokens[-1] not in endings and len(tokens) < budget:
        tokens = [*tokens, min(endings)]  # or a number at the end would count as cut short
    batch.jobs = [replace(batch.jobs[0], observer=recorder, script=tokens)]
    return recorder.explanation(prompt, batch.answer()[0])


def _tokens_of(reply: Any, model: Any, tokenizer: Any, prompt: Any) -> list[int]:
    vocabulary = Vocabulary.of(tokenizer)
    is_encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if not isinstance(reply, str):
        tokens = reply.tolist() if hasattr(reply, "tolist") else reply
        if not isinstance(tokens, list | tuple) or not all(type(t) is int and 0 <= t < len(vocabulary) for t in tokens):
            raise SafeDecodeError(f"a reply must be text, or a list of token ids below {len(vocabulary)}")
    elif is_encoder_decoder or not Prompt(vocabulary, encode(tokenizer, prompt).tokens).open_end:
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
            self.has_begun = True
            self._decoder = ReplyDecoder(sequence)
        else:
            self._note(last)
        self._moment = Moment(sequence.fork(), before, after)

    def explanation(self, prompt: Any, answer: Answer) -> Explanation:
        ids = answer.reply.ids
        result = answer.result
        if len(self._tokens) < len(ids):
            self._note(ids[-1])
        tokens = tuple(_settled(self._tokens[: len(ids)], result))
        return Explanation(_prompt_text(prompt), result, tokens, source=answer.job.source or "")

    def _note(self, token: int) -> None:
        self._tokens.append(self._moment.describe(token, self._decoder.decode(token), self._seen[token]))
        self._seen[token] += 1


def _settled(tokens: list[Token], result: Result) -> abc.Iterator[Token]:
    """The tokens with the modes of the finished reply: a fence's first backticks were still prose when written."""
    starts = [span.start for span in result.spans]
    offset = 0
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
    messages = [*map(read_message, prompt)]
    for part in parts_of(messages):
        if part["type"] in MEDIA:
            del part[part["type"]]  # its source may be megabytes long
    return "\n".join(f"{each['role']}: {each['content'] or each.get('tool_calls', '')}" for each in messages)
