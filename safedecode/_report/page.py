"""An explanation as one HTML page. The reply is plain markup; a script shows the details of one token at a time."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jinja2

from safedecode._reading import MODES
from safedecode._report import steps
from safedecode._report.steps import Candidate, Token
from safedecode._report.text import quoted, visible

if TYPE_CHECKING:
    from safedecode._api.result import Result

_BLOCK_TOKENS, _LONGEST_BLOCK = 150, 1000


@functools.cache
def template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("safedecode._report")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template(name)


def render(prompt: str, result: Result, tokens: Sequence[Token]) -> str:
    spared = Counter(token.role for token in tokens if token.verdict == "spared")
    return template("page.html").render(
        prompt=visible(prompt),
        ending=steps.ending(result),
        summary=[(name, count, steps.SUMMARY_LABELS[name]) for name, count in steps.summary(tokens).items()],
        blocks=[[(token, *_spaced(token), steps.signs(token)) for token in block] for block in _blocks(tokens)],
        details=[_details(token) for token in tokens],
        modes=MODES,
        roles=spared.most_common(),
        verdicts=steps.VERDICTS,
        marks=steps.MARKS,
    )


def _blocks(tokens: Sequence[Token]) -> Iterator[Sequence[Token]]:
    """Runs of whole lines, so that the browser need lay out only those in sight. An endless line is broken too."""
    start = 0
    for end, token in enumerate(tokens, 1):
        if end == len(tokens) or end - start >= (_BLOCK_TOKENS if token.text.endswith("\n") else _LONGEST_BLOCK):
            yield tokens[start:end]
            start = end


def _spaced(token: Token) -> tuple[str, str]:
    """In prose, the space stays outside the word's underline. Elsewhere it is part of the block's background."""
    space, word = steps.shown(token)
    return (space, word) if token.mode == "prose" else ("", space + word)


def _details(token: Token) -> dict[str, Any]:
    return {
        "piece": quoted(token.piece),
        "place": f"id {token.id} · {token.mode} · {token.role}",
        "reason": token.reason,
        "count": f"{token.count} counted, {token.seen} seen before",
        "probability": steps.movement(token),
        "events": steps.events(token),
        "alternatives": list(map(_alternative, token.alternatives)),
    }


def _alternative(other: Candidate) -> list[str]:
    return [quoted(other.piece), other.role, steps.amount(other.paid) if other.paid else "", steps.movement(other)]
