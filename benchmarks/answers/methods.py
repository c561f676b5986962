"""The methods that are compared."""

from benchmarks.quality.methods import DEFAULT, NO_PENALTY, OURS, Setting
from benchmarks.quality.tasks import Task
from safedecode._policy.checks import ROLES

LLAMA_CPP = "llama.cpp"

_REPETITION = {"repetition_penalty": 1.1}
_PRESENCE = {"presence_penalty": 1.5}
_UNPROTECTED = {"protect": [role for role in ROLES if role != "working"]}

OUR_SETTINGS = [
    DEFAULT,
    Setting(OURS, "`repetition_penalty=1.1`", _REPETITION),
    Setting(OURS, "`presence_penalty=1.5`", _PRESENCE),
]
PEERS = [
    Setting(LLAMA_CPP, "`repeat_penalty` 1.1", _REPETITION),
    Setting(LLAMA_CPP, "`presence_penalty` 1.5", _PRESENCE),
]
WITHOUT_WORKING = [
    Setting(OURS, "`repetition_penalty=1.1`, less the role `working`", _REPETITION | _UNPROTECTED),
    Setting(OURS, "`presence_penalty=1.5`, less the role `working`", _PRESENCE | _UNPROTECTED),
]


def settings_for(task: Task, *, only_ours: bool) -> list[Setting]:
    """Open-ended text is here only to show that protecting working leaves it penalised, which needs no peer."""
    settings = []
    if task.scorer:
        settings.append(NO_PENALTY)
    if task.scorer and not only_ours:
        settings += PEERS
    settings += OUR_SETTINGS
    if not only_ours:
        settings += WITHOUT_WORKING
    return settings
