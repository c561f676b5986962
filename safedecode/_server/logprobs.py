"""Log-probabilities, in OpenAI's two shapes."""

import codecs
import itertools

from safedecode._api.answering import Answer
from safedecode._core import Logprob, Reply
from safedecode._vocabulary import Vocabulary
from .json_objects import Json

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


def token_entries(reply: Reply) -> list[Json]:
    """Returns an object for each token, as chat and Responses have them; none if they were not asked for."""
    if reply.logprobs is None:
        return []
    return _entries(reply.start.rules.vocabulary, reply.tokens, reply.logprobs)


def token_columns(answer: Answer, echoed: str) -> Json:
    """Returns the parallel lists of a raw completion. They begin with the prompt's tokens if those were scored."""
    reply = answer.reply
    vocabulary = reply.start.rules.vocabulary
    entries = token_entries(reply)
    offsets = _starts(reply.texts(), len(echoed))
    if answer.prompt_logprobs is not None:
        first, *rest = answer.job.tokens
        unscored = {"token": _text_of(vocabulary, first), "logprob": None, "top_logprobs": None}
        entries = [unscored, *_entries(vocabulary, rest, answer.prompt_logprobs), *entries]
        offsets = _offsets_in_prompt(vocabulary, answer.job.tokens, echoed) + offsets
    return {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [_by_text(entry["top_logprobs"]) for entry in entries],
        "text_offset": offsets,
    }


def _entries(vocabulary: Vocabulary, tokens: list[int], logprobs: list[Logprob]) -> list[Json]:
    def entry(token: int, value: float) -> Json:
        text = _text_of(vocabulary, token)
        return {"token": text, "logprob": max(value, _LEAST_LOGPROB), "bytes": list(vocabulary.piece(token))}

    return [
        entry(token, logprob.value) | {"top_logprobs": list(itertools.starmap(entry, logprob.top))}
        for token, logprob in zip(tokens, logprobs, strict=True)
    ]


def _by_text(top: list[Json] | None) -> dict[str, float] | None:
    """Where two tokens have one text, as parts of characters do, the likelier stands for it."""
    if top is None:
        return None
    values: dict[str, float] = {}
    for entry in top:
        values.setdefault(entry["token"], entry["logprob"])
    return values


def _offsets_in_prompt(vocabulary: Vocabulary, tokens: list[int], prompt: str) -> list[int]:
    """Counts back from the prompt's end, since the tokenizer may have put a BOS or a space before it."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    texts = [decoder.decode(vocabulary.piece(token)) for token in tokens]
    return [max(start, 0) for start in _starts(texts, len(prompt) - sum(map(len, texts)))]


def _starts(texts: list[str], first: int) -> list[int]:
    return list(itertools.accumulate(map(len, texts), initial=first))[:-1]


def _text_of(vocabulary: Vocabulary, token: int) -> str:
    return vocabulary.piece(token).decode(errors="replace")
