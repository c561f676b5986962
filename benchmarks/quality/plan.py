"""Which model answers how many prompts of which task, under which settings. The sizes fit two hours of one core."""

from typing import NamedTuple

from .methods import DEFAULT, NO_PENALTY, OURS, PEERS, RIVAL, STRONG, Setting, preset
from .tasks import Task

GRANITE = "ibm-granite/granite-4.0-350m"
SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))

STRUCTURED = {"extraction": 8, "tools": 12, "code": 6, "copy": 6, "edit": 12, "mixed": 20}
ANSWERS = (*STRUCTURED, "sums")  # the tasks that have a right answer
CORE = [NO_PENALTY, RIVAL, DEFAULT]
OUR_CURVE = [DEFAULT, STRONG]
VARY = Setting(OURS, "vary", {"vary": ["/*/city"]})
STRONG_VARY = Setting(OURS, f"{STRONG.strength}, vary", STRONG.options | VARY.options)


class Run(NamedTuple):
    model: str
    prompts: dict[str, int]  # by task
    settings: list[Setting]


# The picture's two axes. The smallest model repeats itself most, but gets too few structured answers right to lose any.
HARM = Run(MEDIUM, STRUCTURED, [NO_PENALTY, *PEERS, *OUR_CURVE])
REPETITION = Run(SMALL, {"prose": 32, "openings": 4}, HARM.settings)

REPORT = [
    HARM,
    Run(MEDIUM, {"prose": 32}, CORE),
    REPETITION,
    Run(SMALL, {"long": 16}, CORE),
    Run(SMALL, {"sampled": 4}, CORE),
    Run(SMALL, {"prose": 32}, [preset("creative"), preset("technical")]),
    Run(GRANITE, {"prose": 32, "long": 16}, CORE),
    Run(GRANITE, {name: size for name, size in STRUCTURED.items() if name != "mixed"} | {"sums": 8}, [*CORE, STRONG]),
    Run(GRANITE, {"records": 2}, [NO_PENALTY, STRONG, VARY, STRONG_VARY]),
    Run(LARGE, {"prose": 3}, CORE),
]
QUICK = [Run(SMALL, {"prose": 3}, CORE), Run(MEDIUM, {"edit": 3, "mixed": 3}, [*CORE, STRONG])]


def _candidate(presence: float, dry: float, length: int) -> Setting:
    options = {"presence_penalty": presence, "dry_multiplier": dry, "dry_allowed_length": length}
    fixed = {"dry_base": 1.75, "max_penalty": 2.9, "loop_guard": False}
    return Setting(OURS, f"presence {presence}, DRY {dry} from {length}", options | fixed)


_CANDIDATES = [(0.3, 2.9, 2), (1, 1.9, 2), (0.3, 1.5, 1), (0.3, 2.9, 1), (1, 1.2, 1)]
TUNING = [
    Run(model, {"prose": size}, [NO_PENALTY, RIVAL, *(_candidate(*each) for each in _CANDIDATES)])
    for model, size in ((SMALL, 12), (GRANITE, 8))
]


def by_model(runs: list[Run], tasks: dict[str, Task], part: str) -> dict[str, list[tuple[Task, list[Setting]]]]:
    """Each model's tasks, cut to size, with all the settings that any run wants on them."""
    plans: dict[str, dict[str, tuple[Task, list[Setting]]]] = {}
    for model, prompts, settings in runs:
        for name, size in prompts.items():
            plans.setdefault(model, {}).setdefault(name, (tasks[name].part(part, size), []))[1].extend(settings)
    return {model: list(plan.values()) for model, plan in plans.items()}
