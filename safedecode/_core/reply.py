"""A finished reply as a host hands it over, and its text."""

import codecs
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

from safedecode._chat import ChatFormat
from safedecode._core.sequence import Sequence
from safedecode._schema import Verdict


class Reply(NamedTuple):
    start: Sequence  # before the first token
    tokens: list[int]  # less end-of-sequence and pads
    eos: int | None
    verdicts: Mapping[int, Verdict]  # of closing, by position: they rest on scores, which a replay does not have
    prompt_tokens: int = 0
    logprobs: list[float] | None = None
    timed_out: bool = False
    stop: tuple[str, ...] = ()  # the caller's stop texts

    @classmethod
    def of(cls, start: Sequence, row: list[int], verdicts: Mapping[int, Verdict]) -> Self:
        """From the ids that followed the prompt in a returned row."""
        task = start.task
        end = next((at for at, token in enumerate(row) if token in task.eos_ids), None)
        if end is not None:
            return cls(start, row[:end], row[end], verdicts)
        end = len(row)
        while end and row[end - 1] == task.pad_id:
            end -= 1
        return cls(start, row[:end], None, verdicts)

    @property
    def ids(self) -> list[int]:
        return self.tokens if self.eos is None else [*self.tokens, self.eos]

    def with_logprobs(self, logprobs: list[float] | None) -> Self:
        return self._replace(logprobs=None if logprobs is None else logprobs[: len(self.tokens)])

    def replay(self) -> Iterator[tuple[Sequence, int | None]]:
        """Each token with the sequence just before it, and then the sequence after them all, with None."""
        sequence = self.start.fork()
        for token in [*self.tokens, None]:
            if sequence.guide and sequence.length in self.verdicts:
                sequence.guide.recall(self.verdicts[sequence.length])
            yield sequence, token
            if token is not None:
                sequence.accept(token)

    def replayed(self, length: int) -> Sequence:
        return next(sequence for sequence, _ in self.replay() if sequence.length == length)

    def taken_back(self, kept: int, length: int) -> Self:
        """The first `kept` tokens, as a reply that has lost those from there to `length` to the loop guard."""
        start = self.start.rewound(kept, self.start.rules.vocabulary.join(self.tokens[kept:length]))
        verdicts = {at: verdict for at, verdict in self.verdicts.items() if at < kept}
        cut = self._replace(start=start, tokens=self.tokens[:kept], eos=None, verdicts=verdicts)
        return cut.with_logprobs(self.logprobs)

    def continued(self, length: int, rest: "Reply") -> Self:
        """This reply's first `length` tokens, and then another that began there."""
        return self._replace(
            tokens=self.tokens[:length] + rest.tokens,
            eos=rest.eos,
            verdicts={**rest.verdicts, **self.verdicts},
            logprobs=None if rest.logprobs is None else (self.logprobs or [])[:length] + rest.logprobs,
            timed_out=rest.timed_out,
        )


class ReplyDecoder:
    """A reply's text, token by token. Markers that switch modes, such as `<think>`, stay; other controls go."""

    def __init__(self, start: Sequence) -> None:
        self._vocabulary = start.rules.vocabulary
        self._silent = start.task.eos_ids | ChatFormat.of(self._vocabulary).silent
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # SentencePiece puts a space before the first word of a text, which is no part of it.
        self._drops_space = start.begins_text and self._vocabulary.prefixes_space

    def decode(self, token: int) -> str:
        text = "" if token in self._silent else self._decoder.decode(self._vocabulary.piece(token))
        if text and self._drops_space:
            text, self._drops_space = text.removeprefix(" "), False
        return text

    def finish(self) -> str:
        return self._decoder.decode(b"", final=True)
