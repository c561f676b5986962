"""From replies to figures: for each setting, its results on each task, and the picture's coordinates."""

from typing import Any

import numpy as np

from .methods import NO_PENALTY, Setting
from .metrics import TextCounts, bootstrap, count_text, wilson
from .replies import Reply
from .scoring import Score, function_body
from .tasks import Task

STRUCTURED = ("extraction", "tools", "code", "copy", "mixed")
SMOLLM2_PROSE = ("prose", "openings")
GREEDY_PROSE = (*SMOLLM2_PROSE, "distilgpt2", "gpt2")

Runs = dict[str, tuple[Task, dict[Setting, list[Reply]]]]
Figures = dict[str, dict[str, Any]]


def figures(runs: Runs) -> Figures:
    settings = dict.fromkeys(setting for _, replies in runs.values() for setting in replies)
    return {setting.name: _setting_figures(setting, runs) for setting in settings}


def _setting_figures(setting: Setting, runs: Runs) -> dict[str, Any]:
    ran = {name: run for name, run in runs.items() if setting in run[1]}
    result: dict[str, Any] = {"method": setting.method, "strength": setting.strength}
    for name, (task, replies) in ran.items():
        summarise = _structured if task.scorer else _open_ended
        result[name] = summarise(task, replies[setting], replies.get(NO_PENALTY))
    if ran.keys() >= set(STRUCTURED):
        result |= _harm(setting, [ran[name] for name in STRUCTURED])
    if ran.keys() >= set(GREEDY_PROSE):
        counts = {name: _counts(ran[name][1][setting]) for name in GREEDY_PROSE}
        result |= _looping([reply for name in GREEDY_PROSE for reply in counts[name]])
        result["smollm2"] = _looping([reply for name in SMOLLM2_PROSE for reply in counts[name]])
    return result


def scores(task: Task, replies: list[Reply]) -> list[Score]:
    pairs = zip(task.cases, replies, strict=True)
    return [task.scorer(case.prefill + reply.text, case.expected) for case, reply in pairs]


def _structured(task: Task, replies: list[Reply], unpenalised: list[Reply] | None) -> dict[str, float]:
    valid, right = map(sum, zip(*scores(task, replies), strict=True))
    result = {"prompts": len(replies), "valid": valid, "right": right, "loops": _total(_counts(replies)).loops}
    if task.name == "code":
        pairs = zip(_bodies(task, replies), _bodies(task, unpenalised), strict=True)
        result["agrees"] = sum(body is not None and body == plain for body, plain in pairs)
    return result


def _bodies(task: Task, replies: list[Reply]) -> list[str | None]:
    pairs = zip(task.cases, replies, strict=True)
    return [function_body(case.prefill + reply.text, case.expected["entry_point"]) for case, reply in pairs]


def _harm(setting: Setting, runs: list[tuple[Task, dict[Setting, list[Reply]]]]) -> dict[str, Any]:
    """Harm is the share of right answers lost against no penalty, net of those gained."""
    groups = [
        np.array([[score.right for score in scores(task, replies[s])] for s in (setting, NO_PENALTY)], float).T
        for task, replies in runs
    ]
    penalised, plain = np.concatenate(groups).T
    return {
        "harm": bootstrap(groups, lambda penalised, plain: 1 - penalised / plain),
        "worse": int((penalised < plain).sum()),
        "better": int((penalised > plain).sum()),
    }


def _counts(replies: list[Reply]) -> list[TextCounts]:
    return [count_text(*reply) for reply in replies]


def _total(counts: list[TextCounts]) -> TextCounts:
    return TextCounts(*map(sum, zip(*counts, strict=True)))


def _looping(counts: list[TextCounts]) -> dict[str, Any]:
    fourgrams = [(reply.repeated_fourgrams, reply.fourgrams) for reply in counts]
    return {"loops": wilson(_total(counts).loops, len(counts)), "repeats": bootstrap([fourgrams], np.divide)}


def _open_ended(_: Task, replies: list[Reply], unpenalised: list[Reply]) -> dict[str, Any]:
    pairs = list(zip(_counts(replies), _counts(unpenalised), strict=True))
    total = _total(_counts(replies))
    stopwords = [(a.stopwords, a.words, b.stopwords, b.words) for a, b in pairs]
    lengths = [(a.words, a.sentences, b.words, b.sentences) for a, b in pairs]
    return {
        "prompts": total.replies,
        "loops": total.loops,
        "repeats": total.repeated_fourgrams / max(total.fourgrams, 1),
        "words": total.words / total.replies,
        "stopwords": total.stopwords / max(total.words, 1),
        "sentence": total.words / max(total.sentences, 1),
        "stopwords_change": bootstrap([stopwords], lambda a, b, c, d: a / b - c / d),
        "sentence_change": bootstrap([lengths], lambda a, b, c, d: (a / b) / (c / d) - 1),
    }
