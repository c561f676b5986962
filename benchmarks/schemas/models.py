"""Real models: whether replies end valid under strong penalties, and whether extractions keep their keys."""

import json
import random
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import safedecode
from benchmarks.schemas.stepping import ORDERS
from harness.replay import STRONG, chat_text

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
SCHEMAS = Path(__file__).parents[2] / "schemas"
REQUESTS = {
    "invoice": "Invoice INV-2041 of 2024-03-05 from Acme to Bolt Ltd, in EUR: 2 hammers at 12.5 and 1 saw at 30.",
    "meeting": "Plan a 30-minute online review on 2024-05-06 at 09:00 UTC with ann@example.org and bo@example.org.",
    "outline": "Outline a short guide to baking bread.",
    "people": "Ann Lee, 34, and Bo Lee, 36, are both nurses in Oslo. List the people.",
    "ticket_triage": "Triage this ticket: I was charged twice for March, and now I cannot log in on my phone.",
    "tool_call": "Call a tool to write a two-line poem about rain to poem.txt.",
    "verdict": "What is the capital of France?",
}
QUESTIONS = [
    *(f"What is the capital of {place}?" for place in ("Japan", "Peru", "Kenya", "Norway", "Canada")),
    *(f"What is {a} plus {b}?" for a, b in ((2, 3), (17, 25), (100, 41), (8, 9), (60, 60))),
    *(f"Is a {thing} an animal?" for thing in ("whale", "fern", "spider", "cloud", "sparrow")),
    *(f"Why does {event}?" for event in ("ice float", "iron rust", "bread rise", "the moon shine", "rain fall")),
]

EXTRACTION_TOKENS = 64


class Contact(BaseModel):
    name: str
    email: str | None = None
    phone: str | None = None
    age: int | None = None


class Book(BaseModel):
    title: str
    author: str | None = None
    year: int | None = None
    pages: int | None = None


# Model-written. Each type has its records, and how a line of text states each optional field.
RECORDS = {
    Contact: (
        [
            ("Ann Lee", "ann@example.org", "555-0142", 34),
            ("Omar Haddad", "omar@example.com", "555-0177", 52),
            ("Mei Tanaka", "mei@example.net", "555-0109", 27),
        ],
        {"email": "email {}", "phone": "phone {}", "age": "{} years old"},
    ),
    Book: (
        [
            ("Salt Road", "Ida Berg", 1998, 312),
            ("The Glass Hour", "Tom Okafor", 2011, 190),
            ("Winter Bees", "Lena Ruiz", 1974, 448),
        ],
        {"author": "by {}", "year": "published in {}", "pages": "{} pages"},
    ),
}


def real_model(model: Any, tokenizer: Any) -> None:
    prompts = [f"{request} Answer in JSON." for request in REQUESTS.values()]
    options = {"schemas": [SCHEMAS / f"{name}.json" for name in REQUESTS], **STRONG}
    torch.manual_seed(0)
    for name, way in {"greedy": {}, "sampling": {"do_sample": True}, "3 beams": {"num_beams": 3}}.items():
        results = safedecode.generate(model, tokenizer, prompts, max_new_tokens=128, **options, **way)
        closed = sum(result.finish_reason == "closed" for result in results)
        print(f"{name}: {sum(result.valid for result in results)} of {len(results)} valid, {closed} of them closed")

    free, closable = (
        safedecode.generate(model, tokenizer, prompts, max_new_tokens=256, on_budget=way, **options)
        for way in ("cut", "close")
    )
    same = [ours == theirs for ours, theirs in zip(closable, free, strict=True) if theirs.valid]
    print(f"closing on against off: {sum(same)} of the {len(same)} replies that end by themselves are identical")

    asked = [f"{question} Explain your reasoning in words first, then answer in JSON." for question in QUESTIONS]
    options = {"schema": SCHEMAS / "verdict.json", "schema_scope": "block", "answer_tokens": 48, **STRONG}
    results = safedecode.generate(model, tokenizer, asked, max_new_tokens=128, **options)
    both = sum(result.valid and len(result.text.partition("{")[0].split()) >= 5 for result in results)
    closed = sum(result.finish_reason == "closed" for result in results)
    print(f"explain, then answer: {both} of {len(results)} have prose and then a valid block, {closed} closed")


def extraction_cases() -> list[tuple[type[BaseModel], str, BaseModel]]:
    """Each record with all its fields and with one fewer, stated and asked for in a shuffled order."""
    rng, cases = random.Random(0), []
    for kind, (records, phrases) in RECORDS.items():
        first = next(iter(kind.model_fields))
        for record in (dict(zip(kind.model_fields, values, strict=True)) for values in records):
            for keys in (rng.sample(sorted(phrases), count) for count in (3, 2)):
                line = ", ".join([record[first], *(phrases[key].format(record[key]) for key in keys)])
                prompt = f"Extract {', '.join([first, *keys])} as JSON: {line}."
                cases.append((kind, prompt, kind(**{key: record[key] for key in (first, *keys)})))
    return cases


def extraction() -> None:
    import outlines

    model, cases = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32), extraction_cases()
    tokenizer = AutoTokenizer.from_pretrained(GRANITE, padding_side="left")
    kinds, prompts, _ = map(list, zip(*cases, strict=True))

    def ours(**options: Any) -> list[str]:
        results = safedecode.generate(model, tokenizer, prompts, max_new_tokens=EXTRACTION_TOKENS, **options)
        return [result.text for result in results]

    replies = {"no constraint": ours(policy="faithful", loop_guard=False)}
    replies |= {f"key_order={order}": ours(schemas=kinds, key_order=order) for order in ORDERS}
    own = AutoTokenizer.from_pretrained(GRANITE, padding_side="left")
    own.chat_template, replies["outlines"] = None, []  # it gets the very same text
    for kind in RECORDS:
        texts = [chat_text(tokenizer, prompt) for each, prompt, _ in cases if each is kind]
        with torch.compiler.set_stance("force_eager"):
            generator = outlines.Generator(outlines.from_transformers(model, own), kind)
            replies["outlines"] += generator.batch(texts, max_new_tokens=EXTRACTION_TOKENS, do_sample=False)
    for name, texts in replies.items():
        wrong = [text for text, (kind, _, right) in zip(texts, cases, strict=True) if first_record(kind, text) != right]
        print(f"{name:20} {len(cases) - len(wrong)} of {len(cases)} exact", *(f"\n    {text!r}" for text in wrong))


def first_record(kind: type[BaseModel], text: str) -> BaseModel | None:
    """An unconstrained reply may have prose or a fence around its JSON."""
    try:
        return kind.model_validate(json.JSONDecoder().raw_decode(text, text.index("{"))[0])
    except ValueError:
        return None
