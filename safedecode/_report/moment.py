"""Reads one step off the sequence that decoded it, given the scores before and after."""

import copy
import math
from dataclasses import asdict

import numpy as np

from safedecode._base.adjustment import Adjustment
from safedecode._core.sequence import Sequence
from safedecode._hosts.scores import Scores, adjust_row, log_softmax
from safedecode._report.steps import Candidate, Mark, Token, Verdict, amount

ALTERNATIVES = 5
_SMALLEST_MOVE = 5e-4  # in probability
_WHY_SPARED = {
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
    "label": "a short value that repeats as data",
}


class Moment:
    """One step. `sequence` must not have accepted the step's token yet."""

    def __init__(self, sequence: Sequence, before: Scores, after: Scores) -> None:
        self._sequence = sequence
        self._before, self._after = before.copy(), after.copy()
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
        sequence, before, after = self._sequence, float(self._before[token]), float(self._after[token])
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

    def _judge(self, token: Candidate) -> tuple[Verdict, str]:
        sequence = self._sequence
        rules = sequence.rules.penalties.modes[sequence.reader.mode]
        share = sequence.penalties.share(token.id)
        verdict: Verdict
        if not share and token.role in rules.protect:
            verdict, reason = "spared", f"spared: {_WHY_SPARED.get(token.role, token.role)}"
        elif not share:
            verdict, reason = "exempt", "spared: listed in exempt"
        elif not rules.taxes:
            verdict, reason = "free", "no penalty is set here"
        elif not token.count:
            verdict, reason = "free", "not counted before"
        elif not (token.paid and (rules.taxes_tokens or sequence.penalties.repeats_phrase(token.id))):
            verdict, reason = "free", "nothing to pay at this step"
        else:
            verdict, reason = "paid", f"counted {token.count}× before"
            reason += f"; exempt waives {1 - share:.0%}" if share < 1 else ""
            reason += "; listed in penalize" if token.role in rules.protect else ""
        if token.paid:
            loss = self._loss(token)
            reason = f"{loss}: {reason}" if verdict == "paid" else f"{reason}; {loss} to {self._other_cause(token)}"
        return verdict, reason

    @staticmethod
    def _loss(token: Candidate) -> str:
        return f"lost {amount(token.paid)}" if token.paid > 0 else f"gained {amount(-token.paid)}"

    def _other_cause(self, token: Candidate) -> str:
        adjustment = self._sequence.adjustment()
        if token.paid == math.inf and adjustment.schema_mask is not None and not _allows(adjustment, token.id):
            return "the schema"
        if self._sequence.penalties.repeats_value(token.id, self._sequence.reader):
            return "vary"
        return "the loop guard" if self._sequence.is_pushed or adjustment.guard_mask is not None else "logit_bias"

    def _marks(self, favourite: int) -> tuple[Mark, ...]:
        sequence, adjustment = self._sequence, self._sequence.adjustment()
        advised, advice = self._before.copy(), copy.copy(adjustment)
        advice.schema_mask = None
        adjust_row(advised, advice)
        marks: list[Mark] = ["changed"] if advised[favourite] < advised.max() else []
        if sequence.is_pushed or sequence.is_at_rewind:
            marks.append("loop")
        if sequence.guide and adjustment.schema_mask is not None and not _allows(adjustment, int(advised.argmax())):
            # Outside the document, only `answer_tokens` or the budget dictates one token, to end the free text.
            is_dictated = (
                adjustment.schema_mask.sum() == 1 and sequence.guide.fixed and not sequence.reader.document_length
            )
            is_free_text = sequence.task.schema_scope == "block" or sequence.reader.part != "content"
            is_budget = (
                sequence.guide.closing
                or not (sequence.task.schema or sequence.task.tools)
                or (is_dictated and is_free_text)
            )
            marks.append("budget" if is_budget else "schema")
        return tuple(marks)


def _allows(adjustment: Adjustment, token: int) -> bool:
    return adjustment.schema_mask is None or bool(adjustment.schema_mask[token : token + 1].any())
