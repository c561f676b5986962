"""Decodes as a host that looks ahead does, with a model that has one reply in mind and can pick it up again."""

from typing import NamedTuple

import numpy as np

from harness.replay import choose
from safedecode._schema import Conversion
from safedecode._values import Conventions


class Writer:
    """It wants `before + value + after`. Put off its value, it ends the one that it has, and goes on with `after`."""

    def __init__(self, vocabulary, before, value, after, *, doubt=20):
        self.vocabulary = vocabulary
        self._reply = (before + value + after).encode()
        self._before = before.encode()
        self._after = after.encode()
        self._doubt = doubt  # logits between the token that it wants and all others

    def __call__(self, tokens):
        vocabulary = self.vocabulary
        scores = -np.linspace(12, 13, len(vocabulary), dtype=np.float32)
        for rank, way_out in enumerate([b'"', b"'", b"null", b",", b"}", b"]", b")", b"1", b"@", b"."]):
            scores[vocabulary.ids.get(way_out, vocabulary.ids[way_out[:1]])] = -rank
        scores[self._wanted(tokens)] = self._doubt
        return scores

    def _wanted(self, tokens):
        vocabulary = self.vocabulary
        written = vocabulary.join(tokens)
        own = vocabulary.spell(self._reply.decode())
        if tokens == own[: len(tokens)]:
            return [*own, vocabulary.eos_id][len(tokens)]
        if self._reply.startswith(written):
            rest = self._reply[len(written) :]
        else:
            value = written[len(self._before) :].lstrip()
            is_open = value.startswith(b'"') and value.replace(b"\\\\", b"").replace(b'\\"', b"").count(b'"') == 1
            done = max(size for size in range(len(self._after) + 1) if value.endswith(self._after[:size]))
            rest = b'"' + self._after if is_open else self._after[done:]
        return [*vocabulary.spell(rest.decode(errors="ignore")), vocabulary.eos_id][0]


class Finished(NamedTuple):
    text: str
    guide: object  # after a replay
    verdicts: list


def finish(guide, reader, model, conventions=None, *, looks_ahead=True, steps=150):
    vocabulary = model.vocabulary
    tokens = []
    overrides = {}
    verdicts = []

    def replayed():
        twin, twin_reader = guide.fork(), reader.fork()
        for at, token in enumerate(tokens):
            twin_reader.feed(vocabulary.piece(token), token)
            twin.accept(token, twin_reader, overrides.get(at))
        return twin

    def piece(token):
        return b"" if token == vocabulary.eos_id else vocabulary.piece(token)

    while tokens[-1:] != [vocabulary.eos_id] and len(tokens) < steps:
        now = replayed()
        token, override = choose(now, model(tokens))
        is_masked = looks_ahead and override and override.masked is not None
        ahead = now.look_ahead(piece(override.masked), conventions or Conventions()) if is_masked else None
        if ahead:
            row = [*tokens, override.masked]
            ahead.read(piece(override.masked))
            while not ahead.is_over:
                row.append(int(model(row).argmax()))
                ahead.read(piece(row[-1]))
            verdicts.append(verdict := ahead.verdict())
            if isinstance(verdict, Conversion):
                assert verdict.take_back <= now.revisable
                text = vocabulary.join(tokens)
                text = text[: len(text) - verdict.take_back] + verdict.text.removesuffix(b'"')
                while not text.startswith(vocabulary.join(tokens)):
                    tokens.pop()
                    overrides.pop(len(tokens), None)
                for each in vocabulary.spell(text[len(vocabulary.join(tokens)) :].decode()):
                    assert replayed().allowed()[each], text
                    tokens.append(each)
                continue
            override = override._replace(wanted=verdict.wanted)
        if override:
            overrides[len(tokens)] = override
        tokens.append(token)
    text = b"".join(map(piece, tokens)).decode(errors="replace")
    return Finished(text, replayed(), verdicts)
