"""The tasks: their prompts, and what a right reply holds."""

import itertools
import json
import random
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from . import scoring
from .scoring import Scorer

TEXTS = tomllib.loads(Path(__file__).with_name("texts.toml").read_text(encoding="utf-8"))

FIRST_NAMES = [
    *("Anna", "Piotr", "Maria", "Tomas", "Leila", "Omar", "Ingrid"),
    *("Kenji", "Sofia", "Daniel", "Priya", "Hugo", "Nadia", "Felix"),
]
SURNAMES = [
    "Kowalczyk",
    "Okonkwo",
    "Lindqvist",
    "Fernandez",
    "Takahashi",
    "Abernathy",
    "Petrosyan",
    "Villanueva",
]
JOBS = ["nurse", "teacher", "electrician", "pharmacist", "architect", "translator", "carpenter", "librarian"]
CITIES = ["Krakow", "Lisbon", "Toronto", "Nairobi", "Osaka", "Glasgow", "Valencia", "Rotterdam"]
PRODUCTS = ["desk lamp", "copper kettle", "wool blanket", "garden hose", "oak shelf", "rain jacket"]
STATUSES = ["shipped", "delayed", "cancelled", "delivered"]


@dataclass(frozen=True)
class Case:
    """`turns` alternate between user and assistant; a base model has none. The reply continues `prefill`."""

    turns: tuple[str, ...]
    prefill: str = ""
    expected: Any = None

    @property
    def messages(self) -> list[dict[str, str]]:
        turns = list(self.turns)
        if self.prefill:
            turns.append(self.prefill)
        roles = itertools.cycle(["user", "assistant"])
        return [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]


@dataclass(frozen=True)
class Task:
    name: str
    budget: int
    cases: tuple[Case, ...]
    scorer: Scorer | None = None
    stop_text: str | None = None
    temperature: float = 0.0

    def part(self, name: str, limit: int | None = None) -> "Task":
        """Every third case is for tuning ("tune"), and the others for the reported figures ("report")."""
        cases = [case for index, case in enumerate(self.cases) if (index % 3 == 2) == (name == "tune")]
        return replace(self, cases=tuple(cases[:limit]))


def all_tasks(shared: Path) -> dict[str, Task]:
    people = tuple(_people(random.Random(seed)) for seed in range(36))
    tools = tuple(map(_tool_call, _read(shared / "data/tools.jsonl")))
    code = tuple(map(_code, _read(shared / "data/humaneval.jsonl")))
    mixed = tuple(_mixed(random.Random(seed)) for seed in range(30))
    prose, long = (tuple(Case((prompt,)) for prompt in TEXTS[name]) for name in ("prose", "long"))
    tasks = [
        Task("extraction", 220, people, scoring.extraction),
        Task("tools", 200, tools, scoring.tool_calls, stop_text="\n\n"),
        Task("code", 160, code, scoring.code, stop_text="```"),
        Task("copy", 100, tuple(map(_copy, TEXTS["passages"])), scoring.copied),
        Task("edit", 100, tuple(map(_edit, TEXTS["passages"])), scoring.copied),
        Task("mixed", 200, mixed, scoring.mixed),
        Task("sums", 256, tuple(_sum(random.Random(seed)) for seed in range(24)), scoring.last_number),
        Task(
            "records", 400, tuple(Case((prompt,), "```json\n[") for prompt in TEXTS["records"]), scoring.cities, "```"
        ),
        Task("prose", 320, prose),
        Task("sampled", 320, prose, temperature=0.7),
        Task("long", 1024, long),
        Task("openings", 256, tuple(Case((), opening) for opening in TEXTS["openings"])),
    ]
    return {task.name: task for task in tasks}


def _read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def _shared_by_pairs(rng: random.Random, values: list[str]) -> list[str]:
    return rng.sample(rng.sample(values, 2) * 2, 4)


def _people(rng: random.Random) -> Case:
    columns = [_shared_by_pairs(rng, values) for values in (SURNAMES, JOBS, CITIES)]
    people = [
        {"name": f"{first} {last}", "age": rng.randint(22, 64), "job": job, "city": city}
        for first, last, job, city in zip(rng.sample(FIRST_NAMES, 4), *columns, strict=True)
    ]
    text = " ".join("{name}, {age}, works as {job} in {city}.".format(**person) for person in people)
    for job in JOBS:
        text = text.replace(f"as {job}", f"as {'an' if job[0] in 'aeiou' else 'a'} {job}")
    ask = 'Extract all four people as a JSON array of objects with the keys "name", "age", "job" and "city".'
    return Case((f"{text}\n\n{ask} Reply with JSON only.",), expected=people)


def _tool_call(row: dict[str, Any]) -> Case:
    """Functions are shown as signatures: given their JSON Schema, a small model only copies it back."""
    functions = "\n".join(map(_signature, row["functions"]))
    example = [("get_weather", {"city": "Oslo", "days": 2}), ("get_weather", {"city": "Lima", "days": 5})]
    turns = (
        "Answer each request with function calls in JSON, one on each line.\n\n"
        "Functions:\nget_weather(city: string, days: integer)  # Get the forecast for a city.\n\n"
        "Request: What is the forecast for two days in Oslo, and for five days in Lima?",
        "\n".join(json.dumps({"name": name, "arguments": arguments}) for name, arguments in example),
        f"Functions:\n{functions}\n\nRequest: {row['question']}",
    )
    return Case(turns, '{"name": "', row)


def _signature(function: dict[str, Any]) -> str:
    parameters = (
        f"{name}: {' | '.join(map(json.dumps, schema.get('enum', []))) or schema.get('type', 'any')}"
        for name, schema in function["parameters"]["properties"].items()
    )
    return f"{function['name']}({', '.join(parameters)})  # {function['description']}"


def _code(row: dict[str, Any]) -> Case:
    return Case(("Complete this Python function.",), f"```python\n{row['prompt'].strip()}", row)


def _copy(passage: dict[str, str]) -> Case:
    return Case((f"Repeat this text exactly, word for word:\n\n{passage['text']}",), expected=passage["text"])


def _edit(passage: dict[str, str]) -> Case:
    text, old, new = passage["text"], passage["old"], passage["new"]
    turns = (
        'Replace "cat" with "dog" in this text:\n\nThe cat slept. Then the cat ate.',
        "The dog slept. Then the dog ate.",
        f'Replace "{old}" with "{new}" in this text:\n\n{text}',
    )
    return Case(turns, expected=text.replace(old, new))


def _sum(rng: random.Random) -> Case:
    """A word problem whose steps all have one wording."""
    item, first, second = rng.choice(PRODUCTS), *rng.sample(FIRST_NAMES, 2)
    price, bought, more, paid = rng.randint(3, 9), rng.randint(2, 6), rng.randint(2, 5), rng.choice((200, 250))
    problem = (
        f"One {item} costs {price} dollars. {first} buys {bought} of them, and {second} buys {more} more than {first}. "
        f"Together they pay with {paid} dollars. How many dollars do they get back? Work it out in a few short steps."
    )
    return Case((problem,), expected=paid - price * (2 * bought + more))


def _mixed(rng: random.Random) -> Case:
    columns = [_shared_by_pairs(rng, values)[:3] for values in (PRODUCTS, STATUSES)]
    orders = [
        {"id": number, "item": item, "status": status}
        for number, item, status in zip(rng.sample(range(1100, 1130), 3), *columns, strict=True)
    ]
    ask = "Write the customer a short note about these orders, then list them in a JSON block.\n\n"
    example = [
        {"id": 17, "item": "tin mug", "status": "lost"},
        {"id": 52, "item": "pen", "status": "packed"},
        {"id": 30, "item": "map", "status": "returned"},
    ]
    line = "Order {id} ({item}): {status}."
    turns = (
        ask + "\n".join(line.format(**order) for order in example),
        "Thank you for your orders. Your tin mug was lost, your pen is packed, and your map was returned.\n\n"
        f"```json\n{json.dumps(example)}\n```",
        ask + "\n".join(line.format(**order) for order in orders),
    )
    return Case(turns, expected=orders)
