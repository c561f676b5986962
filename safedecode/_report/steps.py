"""What happened to each token of a reply, and how that is put in words. Every view shares these words."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from safedecode._api.result import Result
from safedecode._base.changes import Change
from safedecode._reading import Mode
from safedecode._report.text import quoted, visible

Treatment = Literal["spared", "exempt", "free", "paid"]
Mark = Literal["changed", "loop", "schema", "budget"]

_SHOWN_WISH = 40  # characters
MARKS: dict[Mark, tuple[str, str]] = {
    "changed": ("◆", "the policy changed the top choice"),
    "loop": ("↻", "the loop guard acted"),
    "schema": ("■", "the schema forced the token"),
    "budget": ("▼", "the budget forced the token"),
}
VERDICTS: dict[Treatment, str] = {
    "paid": "content that was penalised",
    "free": "content with no penalty",
    "spared": "protected by its role",
    "exempt": "exempt",
}
SUMMARY_LABELS = {
    "tokens": "tokens",
    "repeats_spared": "repeats protected",
    "paid": "penalised",
    "changed": "choices changed",
    "loop": "loop guard steps",
    "schema": "forced by the schema",
    "budget": "forced by the budget",
}
ENDINGS = {"stop": "ended by itself", "length": "cut off at the budget", "closed": "closed for the model"}


@dataclass(frozen=True, slots=True)
class Candidate:
    """A token that could have come at one step. Probabilities are those before any temperature or top-p."""

    id: int
    piece: str
    """The token as the tokenizer has it, with escapes for the bytes of an unfinished character."""
    role: str
    count: int
    """How often it had been counted: as content, and within the window."""
    before: float
    after: float
    paid: float
    """What its score lost to penalties, biases and the loop guard: infinite if it was banned or masked."""


@dataclass(frozen=True, slots=True)
class Token(Candidate):
    """The token that did come."""

    text: str
    """What it added to the reply: nothing for a control token, or for a character's first bytes."""
    mode: Mode
    seen: int
    """How often it stands earlier in the reply, counted or not."""
    verdict: Treatment
    reason: str
    marks: tuple[Mark, ...]
    displaced: Candidate | None
    """The model's own top choice, where that was no longer on top."""
    alternatives: tuple[Candidate, ...]
    """The other tokens whose probability moved most."""


def shown(token: Token) -> tuple[str, str]:
    """What stands for a token in the reply: its leading spaces, and the rest. A control token has its name."""
    text = visible(token.text or (token.piece if token.role == "special" else ""))
    word = text.lstrip(" ") or text
    return text[: len(text) - len(word)], word


def signs(token: Token) -> str:
    return "".join(MARKS[mark][0] for mark in token.marks)


def amount(paid: float) -> str:
    return "all" if paid == math.inf else f"{paid:.3g}" if abs(paid) < 0.01 else f"{paid:.2f}"


def percent(probability: float) -> str:
    return "0%" if probability == 0 else "<0.1%" if probability < 0.0005 else f"{probability:.1%}"


def movement(candidate: Candidate) -> str:
    return f"{percent(candidate.before)} → {percent(candidate.after)}"


def events(token: Token) -> list[str]:
    """A line for each of the token's marks, and one for the choice that it displaced."""
    lines = [" ".join(MARKS[mark]) for mark in token.marks]
    if token.displaced:
        lines.append(f"the model's own choice was {quoted(token.displaced.piece)}, {movement(token.displaced)}")
    return lines


def summary(tokens: Sequence[Token]) -> dict[str, int]:
    repeats = Counter(token.verdict for token in tokens if token.seen)
    marks = Counter(mark for token in tokens for mark in token.marks)
    return {
        "tokens": len(tokens),
        "repeats_spared": repeats["spared"] + repeats["exempt"],
        "paid": sum(token.verdict == "paid" for token in tokens),
        **{mark: marks[mark] for mark in MARKS},
    }


def change_text(change: Change) -> str:
    wanted = f"; the model wanted {quoted(change.wanted[-_SHOWN_WISH:])}" if change.wanted else ""
    return f"{quoted(change.pointer)} ({change.cause}{wanted})"


def ending(result: Result) -> str:
    check = "" if result.valid is None else "; valid" if result.valid else f"; not valid: {result.error}"
    forced = f"; not the model's own: {', '.join(map(change_text, result.changes))}" if result.changes else ""
    rewound = f"; {len(result.discarded)} characters of a loop were rewound" if result.discarded else ""
    return visible(ENDINGS[result.finish_reason] + check + forced + rewound, keep="")
