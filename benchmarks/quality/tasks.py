"""The tasks: which model gets which prompts, and what a right reply holds."""

import json
import random
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from . import scoring
from .scoring import Scorer

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"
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
PERSON = {"name": "string", "age": "integer", "job": "string", "city": "string"}
PEOPLE_SCHEMA = {
    "type": "array",
    "items": {
        "type": "object",
        "properties": {key: {"type": kind} for key, kind in PERSON.items()},
        "required": list(PERSON),
        "additionalProperties": False,
    },
}


@dataclass(frozen=True)
class Case:
    """`turns` alternate between user and assistant; a base model has none. The reply continues `prefill`."""

    turns: tuple[str, ...]
    prefill: str = ""
    expected: Any = None


@dataclass(frozen=True)
class Task:
    name: str
    model: str
    budget: int
    cases: tuple[Case, ...]
    scorer: Scorer | None = None
    stop_text: str | None = None
    schema: dict[str, Any] | None = None
    temperature: float = 0.0

    def part(self, name: str, limit: int | None = None) -> "Task":
        """Every third case is for tuning ("tune"), and the others for the reported figures ("report")."""
        cases = [case for index, case in enumerate(self.cases) if (index % 3 == 2) == (name == "tune")]
        return replace(self, cases=tuple(cases[:limit]))


def all_tasks(shared: Path) -> list[Task]:
    people = tuple(_people(random.Random(seed)) for seed in range(36))
    tools = tuple(map(_tool_call, _read(shared / "data/tools.jsonl")))
    code = tuple(map(_code, _read(shared / "data/humaneval.jsonl")[:48]))
    mixed = tuple(_mixed(random.Random(seed)) for seed in range(30))
    prose = tuple(Case((prompt,)) for prompt in TEXTS["prose"])
    openings = tuple(Case((), opening) for opening in TEXTS["openings"])
    return [
        Task("extraction", LARGE, 220, people, scoring.extraction),
        Task("tools", LARGE, 200, tools, scoring.tool_calls, stop_text="\n\n"),
        Task("code", LARGE, 160, code, scoring.code, stop_text="```"),
        Task("copy", LARGE, 100, _copies_and_edits(), scoring.copied),
        Task("mixed", LARGE, 200, mixed, scoring.mixed),
        Task("schema", LARGE, 220, people, scoring.extraction, schema=PEOPLE_SCHEMA),
        Task("prose", SMALL, 256, prose),
        Task("sampled", SMALL, 256, prose[:24], temperature=0.7),
        Task("openings", SMALL, 256, openings),
        Task("distilgpt2", "distilbert/distilgpt2", 256, openings),
        Task("gpt2", "openai-community/gpt2", 256, openings),
    ]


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


def _copies_and_edits() -> tuple[Case, ...]:
    copies, edits = [], []
    for passage in TEXTS["passages"]:
        text, old, new = passage["text"], passage["old"], passage["new"]
        copies.append(Case((f"Repeat this text exactly, word for word:\n\n{text}",), expected=text))
        turns = (
            'Replace "cat" with "dog" in this text:\n\nThe cat slept. Then the cat ate.',
            "The dog slept. Then the dog ate.",
            f'Replace "{old}" with "{new}" in this text:\n\n{text}',
        )
        edits.append(Case(turns, expected=text.replace(old, new)))
    return (*copies, *edits)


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
