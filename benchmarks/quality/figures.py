"""From replies to figures: for each model and setting, its results on each task, and the picture's coordinates."""

from typing import Any

import numpy as np

from .methods import NO_PENALTY, Setting
from .metrics import TextCounts, bootstrap, count_text, wilson
from .plan import ANSWERS, HARM, REPETITION
from .replies import Replies, Reply
from .scoring import Score
from .tasks import Task

Row = dict[str, Any]
Figures = dict[str, dict[str, Row]]  # by model, then by setting


def figures(tasks: dict[str, Task], replies: Replies) -> dict[str, Row]:
    """One model's. Its tasks are pooled as "structured" and, if they are the picture's, as "open"."""
    settings = dict.fromkeys(setting for by_setting in replies.values() for setting in by_setting)
    return {setting.name: _row(setting, tasks, replies) for setting in settings}


def tradeoff(figures: Figures) -> dict[str, Row]:
    """For each setting of the picture, its harm and its repetition."""
    harmed, repeating = figures[HARM.model], figures[REPETITION.model]
    return {s.name: harmed[s.name] | harmed[s.name]["structured"] | repeating[s.name]["open"] for s in HARM.settings}


def _row(setting: Setting, tasks: dict[str, Task], replies: Replies) -> Row:
    pairs = {name: (ran[setting], ran[NO_PENALTY]) for name, ran in replies.items() if setting in ran}
    row: Row = {"method": setting.method, "strength": setting.strength}
    for name, (own, plain) in pairs.items():
        row[name] = _scored(tasks[name], own, plain) if tasks[name].scorer else _open_ended(own, plain)
    if scored := [name for name in pairs if name in ANSWERS]:
        row["structured"] = harm([_rights(tasks[name], *pairs[name]) for name in scored])
    if pairs.keys() >= REPETITION.prompts.keys():
        counts = [reply for name in REPETITION.prompts for reply in _counts(pairs[name][0])]
        row["open"] = {"loops": wilson(_total(counts).loops, len(counts)), "repeats": _repeats(counts)}
    return row


def _scores(task: Task, replies: list[Reply]) -> list[Score]:
    pairs = zip(task.cases, replies, strict=True)
    return [task.scorer(case.prefill + reply.text, case.expected) for case, reply in pairs]


def _rights(task: Task, own: list[Reply], plain: list[Reply]) -> np.ndarray:
    """A row for each prompt: how right it is with the setting, and with no penalty."""
    return np.array([[score.right for score in _scores(task, replies)] for replies in (own, plain)], float).T


def _scored(task: Task, own: list[Reply], plain: list[Reply]) -> Row:
    valid, right = map(sum, zip(*_scores(task, own), strict=True))
    lost = int(np.less(*_rights(task, own, plain).T).sum())
    return {"prompts": len(own), "valid": valid, "right": right, "lost": lost, "loops": _total(_counts(own)).loops}


def harm(groups: list[np.ndarray]) -> Row:
    """Harm is the share of right answers lost against no penalty, net of those gained. Each task weighs the same."""
    own, plain = np.concatenate(groups).T
    return {
        "prompts": len(own),
        "harm": bootstrap(groups, lambda own, plain: 1 - own / plain),
        "lost": int((own < plain).sum()),
        "gained": int((own > plain).sum()),
    }


def _counts(replies: list[Reply]) -> list[TextCounts]:
    return [count_text(reply.text, reply.stopped) for reply in replies]


def _total(counts: list[TextCounts]) -> TextCounts:
    return TextCounts(*map(sum, zip(*counts, strict=True)))


def _repeats(counts: list[TextCounts]) -> tuple[float, float, float]:
    return bootstrap([[(reply.repeated_fourgrams, reply.fourgrams) for reply in counts]], np.divide)


def _open_ended(own: list[Reply], plain: list[Reply]) -> Row:
    pairs = list(zip(_counts(own), _counts(plain), strict=True))
    stopwords = [(a.stopwords, a.words, b.stopwords, b.words) for a, b in pairs]
    lengths = [(a.words, a.sentences, b.words, b.sentences) for a, b in pairs]
    return {
        "prompts": len(own),
        "tokens": sum(reply.tokens for reply in own) / len(own),
        "loops": _total(_counts(own)).loops,
        "repeats": _repeats(_counts(own)),
        "stopwords_change": bootstrap([stopwords], lambda a, b, c, d: a / b - c / d),
        "sentence_change": bootstrap([lengths], lambda a, b, c, d: (a / b) / (c / d) - 1),
    }
