"""Writes replies with tools and no model: the scores come from a script, or from a random generator."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.replay import choose
from safedecode._base.changes import Override
from safedecode._chat import ChatFormat, Prompt
from safedecode._schema import Schema, start_guide
from safedecode._tools import CallGuide, Toolset
from safedecode._vocabulary import Vocabulary

Scores = Callable[[list[int]], NDArray[np.float32]]

EOS = "</s>"
_MARKER = re.compile(
    r"<\|[^<>\s]*?\|>|<｜[^<>\s]*｜>|｜DSML｜|<[/|]?\w*(?:tool|think|arg_)[\w:]*\|?>|\[/?[A-Z_]{4,}\]|\]<\]\w+\[>\["
)


def with_template(base: Vocabulary, template: str, *, controls: bool) -> Vocabulary:
    """A tokenizer's ordinary tokens under another template, whose markers are `controls` or ordinary text."""
    names = sorted({EOS, *(_MARKER.findall(template) if controls else ())}, key=lambda name: (-len(name), name))
    pieces = [b"" if token in base.special else piece for token, piece in enumerate(base.pieces)]
    ids = {name: len(pieces) + at for at, name in enumerate(names)}
    return Vocabulary(
        pieces + [name.encode() for name in names],
        frozenset(ids.values()),
        _Encoder(base, ids),
        eos_id=ids[EOS],
        templates={"default": template},
        template_variables={"bos_token": "", "eos_token": EOS},
    )


class _Encoder:
    def __init__(self, base: Vocabulary, controls: dict[str, int]) -> None:
        self._base, self._controls = base, controls
        self._split = re.compile(f"({'|'.join(map(re.escape, controls))})").split

    def __call__(self, text: str, add_special_tokens: bool = False) -> list[int]:
        parts = ([self._controls[part]] if part in self._controls else self._plain(part) for part in self._split(text))
        return [token for part in parts for token in part]

    def _plain(self, text: str) -> list[int]:
        base = self._base
        spelt = ([*self._halves(token)] if token in base.special else [token] for token in base.spell(text) or ())
        return [token for tokens in spelt for token in tokens] if text else []

    def _halves(self, control: int) -> Iterable[int]:
        name = self._base.piece(control).decode()
        return self._plain(name[:1]) + self._plain(name[1:])


class Conversation:
    """One request, and the reply to it as it is written."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        tools: list[Any],
        *,
        budget: int | None = None,
        prefill: str = "",
        schema: Any = None,
        scope: Any = "reply",
        choice: Any = None,
        parallel: bool | None = None,
        **ending: Any,
    ) -> None:
        toolset = Toolset.parse(tools, choice=choice, parallel=parallel)
        assert toolset is not None
        self.vocabulary, self.budget, self.eos = vocabulary, budget, vocabulary.eos_id
        self.shown = toolset.for_template(vocabulary)
        text = ChatFormat.of(vocabulary).render([{"role": "user", "content": "Go on."}], self.shown, True)
        prompt = Prompt(vocabulary, vocabulary.encode(f"{text}{prefill}"))
        self.reader = reader = prompt.reader()
        ending = {"budget": budget, "eos_ids": frozenset([self.eos]), **ending}
        answer = schema and start_guide(
            Schema.parse(schema), vocabulary, reader=reader, prefill=b"", scope=scope, **ending
        )
        self.guide = CallGuide(toolset, vocabulary, prompt, reader, answer=answer, **ending)
        self.tokens: list[int] = []

    @property
    def text(self) -> str:
        return self.vocabulary.join(self.tokens).decode(errors="replace").removesuffix(EOS)

    def accept(self, token: int, override: Override | None = None) -> None:
        self.reader.feed(self.vocabulary.piece(token), token)
        self.guide.accept(token, self.reader, override)
        self.tokens.append(token)

    def write(self, scores_after: Scores) -> "Conversation":
        """Greedily, to the end."""
        while self.tokens[-1:] != [self.eos] and len(self.tokens) != self.budget:
            self.accept(*choose(self.guide, scores_after(self.tokens)))
        return self


def scripted(vocabulary: Vocabulary, reply: str) -> Scores:
    """A model that wants to write `reply` as its tokenizer would, and then to end. Put off that, it ends."""
    wanted = [*vocabulary.encode(reply), vocabulary.eos_id]
    ties = -np.linspace(1, 2, len(vocabulary), dtype=np.float32)
    ties[vocabulary.eos_id] = 0

    def scores_after(tokens: list[int]) -> NDArray[np.float32]:
        scores = ties.copy()
        if tokens == wanted[: len(tokens)]:
            scores[wanted[len(tokens)]] = 1
        return scores

    return scores_after


def at_random(vocabulary: Vocabulary, seed: int) -> Scores:
    """Noise, with a varying liking for the punctuation that leads a reply into the corners of a schema."""
    generator, liked = np.random.default_rng(seed), vocabulary.table(_punctuation)
    return lambda _: generator.random(len(vocabulary), np.float32) * (1 + liked * np.float32(generator.random() ** 8))


def _punctuation(vocabulary: Vocabulary) -> NDArray[np.float32]:
    is_liked = [bool(piece) and not piece.strip(b'"{}[],:<>/\n01.-\\') for piece in vocabulary.pieces]
    return np.array(is_liked, np.float32)
