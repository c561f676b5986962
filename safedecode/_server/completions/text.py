"""`/v1/completions`: a text that is continued as it stands, or the gap between two."""

from collections.abc import Iterator
from typing import Annotated, Any

from safedecode._api.answering import Answer
from safedecode._api.prompts import RawText
from safedecode._api.turn_events import ContinuationStream, TextDelta, TurnEvent
from safedecode._base import PolicyError
from safedecode._chat import MAX_PROMPT_LENGTH
from safedecode._chat.infill import infill_of
from safedecode._core import DecodeOptions
from safedecode._policy import checks
from safedecode._policy.checks import wanted
from safedecode._vocabulary import Vocabulary
from ..fields import SharedFields, read_fields, read_order
from ..json_objects import Json
from ..logprobs import token_columns
from ..served import Served
from ..translator import Submission
from .choices import LIMIT_NAMES, MOST_CHOICES, ChoiceFields, ChoicesTranslator, choice_keywords

_PromptText = Annotated[str, wanted("a text, token ids, or a list of those")]


class TextFields(SharedFields, ChoiceFields, total=False):
    suffix: str
    echo: bool


class TextTranslator(ChoicesTranslator):
    _ID_PREFIX = "cmpl"
    _OBJECT = "text_completion"
    _CHUNK_OBJECT = "text_completion"

    def __init__(self, body: Json, served: Served) -> None:
        super().__init__(body, served)
        fields = read_fields(body, TextFields, "prompt")
        n = fields.get("n", 1)
        prompts = _read_prompts(body.get("prompt"), n, served.vocabulary)
        echoes = fields.get("echo", False)
        zero_limits = [name for name in LIMIT_NAMES if echoes and fields.get(name) == 0]
        keywords = choice_keywords(fields | dict.fromkeys(zero_limits, 1), [])
        if suffix := fields.get("suffix"):
            if echoes:
                raise PolicyError("echo cannot be honoured together with a suffix")
            infill = served.vocabulary.table(infill_of)
            prompts = [_with_suffix(prompt, suffix, served.vocabulary) for prompt in prompts]
            keywords["eos_token_id"] = sorted(served.host.eos_ids(DecodeOptions()) | infill.endings)
            fields["safedecode"] = {"mode": "code", **fields.get("safedecode", {})}
        self.submission = Submission(
            prompts=prompts,
            order=read_order(served, fields, keywords, dry_counts=True),
            streams=fields.get("stream", False),
            n=n,
            stream_kind=ContinuationStream,
            scores_prompts=echoes and "logprobs" in keywords,
            wants_reply=not zero_limits,
        )
        self._echoed = [str(prompt) if echoes else "" for prompt in prompts for _ in range(n)]
        self._texts = [*self._echoed]

    def opening(self, prompt_tokens: int) -> Iterator[str]:
        for choice, text in enumerate(self._echoed):
            if text:
                yield self._piece_frame(choice, {"text": text})

    def _pieces(self, choice: int, event: TurnEvent) -> Iterator[Json]:
        if isinstance(event, TextDelta):
            self._texts[choice] += event.text
            yield {"text": event.text}

    def _content(self, choice: int) -> tuple[Json, Json]:
        return {"text": self._texts[choice]}, {"text": ""}

    def _logprobs(self, choice: int, answer: Answer) -> Json:
        return token_columns(answer, self._echoed[choice])


def _read_prompts(given: Any, n: int, vocabulary: Vocabulary) -> list[RawText]:
    is_one = not isinstance(given, list) or not given or isinstance(given[0], int)
    prompts = [given] if is_one else given
    if len(prompts) * n > MOST_CHOICES:
        raise PolicyError(f"prompt and n may make at most {MOST_CHOICES} choices, got {len(prompts) * n:,}")
    return [_read_prompt(prompt, vocabulary) for prompt in prompts]


def _read_prompt(given: object, vocabulary: Vocabulary) -> RawText:
    if isinstance(given, list) and all(type(token) is int and 0 <= token < len(vocabulary) for token in given):
        return RawText.of_tokens(given, vocabulary)
    return RawText(checks.check(_PromptText, "prompt", given))


def _with_suffix(prefix: str, suffix: str, vocabulary: Vocabulary) -> RawText:
    if len(prefix) + len(suffix) > MAX_PROMPT_LENGTH:
        raise PolicyError(f"prompt and suffix may have at most {MAX_PROMPT_LENGTH:,} characters together")
    return RawText.of_tokens(vocabulary.table(infill_of).prompt(prefix, suffix), vocabulary)
