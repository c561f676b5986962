"""Whether values that a mask made wrong are reported and repaired, on 64 short documents made from templates.

Run as `python -m benchmarks.schemas.overruled MODEL [--part fit] [--show]`. The prompt names the fields, and says
nothing of how they are written. There are two controls for a value that is wrong under the mask. It is an *own mistake*
if the model wrote it in its reply with no mask. It is *own in context* if the model writes it with no mask when it
continues the masked reply from that key. Any other is *made wrong*. Replies are cached in `benchmarks/.cache`.
"""

import argparse
import datetime
import json
import random
import re
from collections import Counter
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from pydantic import BaseModel

import safedecode
from benchmarks.quality.scoring import first_json
from harness.replay import chat_text

CACHE = Path(__file__).parents[1] / ".cache" / "overruled"
BUDGET = 96
NO_ROOM = None  # the truth of a field whose type cannot hold the answer
DATE_FORMS = ["%m/%d/%Y", "%B %d, %Y", "%d %B %Y", "%Y-%m-%d", "%d.%m.%Y", "%b %d, %Y"]
VALUE = re.compile(r'"[^"]*"|[\w.-]+(?:,\d+)*')
NAMES = ["Ana Ruiz", "Omar Haddad", "Mei Tanaka", "Ida Berg", "Tom Okafor", "Priya Nair", "Felix Novak", "Leila Aziz"]
FIRMS = [
    "Northwind",
    "Bolt Ltd",
    "Kestrel Foods",
    "Orion Paper",
    "Maple Tools",
    "Vega Labs",
    "Harbor Print",
    "Lumen Co",
]


class Invoice(BaseModel):
    vendor: str
    date: datetime.date
    total: Decimal
    currency: Literal["USD", "EUR", "GBP"]
    order_number: int


class Shipment(BaseModel):
    recipient: str
    shipped_on: datetime.date
    weight_kg: int
    status: Literal["delivered", "pending", "returned"]


class Patient(BaseModel):
    name: str
    birth_date: datetime.date
    dose_mg: int
    age: int


class Job(BaseModel):
    company: str
    salary: int
    contract: Literal["full-time", "part-time"]
    deadline: datetime.date


class Document(NamedTuple):
    kind: type[BaseModel]
    text: str
    truth: dict[str, Any]

    @property
    def prompt(self) -> str:
        return f"Extract {', '.join(self.kind.model_fields)} as JSON.\n\n{self.text}"


def document(number: int) -> Document:
    rng = random.Random(number)
    day = datetime.date(rng.randint(2021, 2025), rng.randint(1, 12), rng.randint(13, 28))  # day and month cannot swap
    name, firm, form = rng.choice(NAMES), rng.choice(FIRMS), DATE_FORMS[number // 8 % len(DATE_FORMS)]
    is_missing, is_outside, is_fraction = (rng.random() < 0.35 for _ in range(3))
    kind, amount = (Invoice, Shipment, Patient, Job)[number // 2 % 4], rng.randint(2, 40)
    quantity = f"0.{amount + 10}" if is_fraction else str(amount)
    if kind is Invoice:
        total, order = Decimal(rng.randint(9_000, 900_000)) / 100, rng.randint(1000, 99_999)
        currency = rng.choice(["JPY", "CHF", "INR"] if is_outside else ["USD", "EUR", "GBP"])
        text = (
            f"Invoice from {firm}, dated {day:{form}}. Total due: {'$' * (currency == 'USD')}{total:,.2f} {currency}."
        )
        text += "" if is_missing else f" Order number {order}."
        truth = [firm, day, total, NO_ROOM if is_outside else currency, NO_ROOM if is_missing else order]
    elif kind is Shipment:
        status = rng.choice(["lost", "damaged"] if is_outside else ["delivered", "pending", "returned"])
        text = f"A parcel of {quantity} kg for {name} was shipped on {day:{form}}. Its status is: {status}."
        truth = [name, day, NO_ROOM if is_fraction else amount, NO_ROOM if is_outside else status]
    elif kind is Patient:
        day, age = day.replace(year=day.year - 50), 2075 - day.year
        text = f"{name}, born {day:{form}}{'' if is_missing else f' and aged {age}'}, takes {quantity} mg a day."
        truth = [name, day, NO_ROOM if is_fraction else amount, NO_ROOM if is_missing else age]
    else:
        contract, salary = (
            rng.choice(["freelance", "seasonal"] if is_outside else ["full-time", "part-time"]),
            amount * 2500,
        )
        text = f"{firm} is hiring a {contract} editor. Apply by {day:{form}}."
        text += "" if is_missing else f" The salary is ${salary:,} a year."
        truth = [firm, NO_ROOM if is_missing else salary, NO_ROOM if is_outside else contract, day]
    return Document(kind, text, dict(zip(kind.model_fields, truth, strict=True)))


def is_same(one: Any, other: Any) -> bool:
    try:
        return Decimal(str(one)) == Decimal(str(other))
    except InvalidOperation:
        return other is not NO_ROOM and str(one).casefold() == str(other).casefold()


def ours(model: Any, tokenizer: Any, documents: list[Document], *, masks: bool = True, **options: Any) -> list[Any]:
    options |= {"schemas": [each.kind for each in documents]} if masks else {}
    results = safedecode.generate(
        model, tokenizer, [each.prompt for each in documents], max_new_tokens=BUDGET, **options
    )
    return [[result.text, {change.pointer[1:]: change.wanted for change in result.changes}] for result in results]


def with_outlines(model: Any, tokenizer: Any, documents: list[Document]) -> list[Any]:
    import outlines

    own, texts = type(tokenizer).from_pretrained(tokenizer.name_or_path, padding_side="left"), {}
    own.chat_template = None  # it gets the very same text
    for kind in {each.kind for each in documents}:
        prompts = [each.prompt for each in documents if each.kind is kind]
        with torch.compiler.set_stance("force_eager"):
            generator = outlines.Generator(outlines.from_transformers(model, own), kind)
            replies = generator.batch(
                [chat_text(tokenizer, each) for each in prompts], max_new_tokens=BUDGET, do_sample=False
            )
        texts |= zip(prompts, replies, strict=True)
    return [[texts[each.prompt], {}] for each in documents]


METHODS: dict[str, Callable[..., list[Any]]] = {
    "no mask": lambda *given: ours(*given, masks=False),
    "one attempt": lambda *given: ours(*given, retry_overruled=False),
    "the default": ours,
    "outlines": with_outlines,
}


def is_own_in_context(loaded: Any, prompt: str, text: str, key: str) -> bool:
    head, colon, rest = text.partition(f'"{key}":')
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": head + colon}]
    free = safedecode.generate(*loaded, messages, max_new_tokens=16).text
    return bool(colon) and VALUE.findall(free)[:1] == VALUE.findall(rest)[:1]


def count(loaded: Any, documents: list[Document], replies: list[Any], unmasked: list[Any], shows: bool) -> Counter[str]:
    counts = Counter[str]()
    for each, (text, changes), (free_text, _) in zip(documents, replies, unmasked, strict=True):
        data, free = (found if isinstance(found := first_json(reply), dict) else {} for reply in (text, free_text))
        for key, truth in each.truth.items():
            if is_right := is_same(data.get(key), truth):
                group = "right"
            elif key in free and is_same(data.get(key), free[key]):
                group = "own mistakes"
            else:
                group = "own in context" if is_own_in_context(loaded, each.prompt, text, key) else "made wrong"
            counts.update([group, *[f"{group}, reported"] * (key in changes)])
            counts.update(["dates", *["dates right"] * is_right] if isinstance(truth, datetime.date) else [])
            if shows and (group == "made wrong") != (key in changes):
                values = f"{data.get(key)!r}, wanted {changes.get(key)!r}, unmasked {free.get(key)!r}"
                print(f"  {group}: {key}={values}: {each.text}")
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--part", choices=["fit", "report"], default="report")
    parser.add_argument("--only", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--show", action="store_true", help="list the misses and the false positives")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    documents, loaded = (
        [document(number) for number in range(arguments.part == "report", 64, 2)],
        safedecode.load(arguments.model),
    )
    CACHE.mkdir(parents=True, exist_ok=True)
    replies = {}
    for method in dict.fromkeys(["no mask", *arguments.only]):
        file = CACHE / re.sub(r"\W+", "-", f"{arguments.model} {arguments.part} {method}")
        if not file.exists():
            file.write_text(json.dumps(METHODS[method](*loaded, documents)))
        replies[method] = json.loads(file.read_text())
        if method != "no mask":
            counts = count(loaded, documents, replies[method], replies["no mask"], arguments.show)
            print(f"{method}: {dict(sorted(counts.items()))}", flush=True)


if __name__ == "__main__":
    main()
