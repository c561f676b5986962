"""The guard on real models, greedy and in float32."""

import argparse
import json
import re
import statistics
import warnings
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import BaseModel
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessorList

import safedecode
from harness.guarding import Guarded
from harness.loop_cases import reviews
from harness.looping import ends_in_loop
from harness.replay import chat_text, read_rows
from safedecode import Policy
from safedecode._api.answering import Batch, host_of

CASES = Path(__file__).parents[2] / "tests/cases/loops.jsonl"
OPENINGS = Path(__file__).with_name("openings.txt")
LEAD_IN_TOKENS = 1000
FREE_TOKENS = 130
GUARD_ALONE = {"repetition_penalty": 1.0}


def load(name: str) -> tuple[Any, Any]:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)


def lead_in(tokenizer: Any, case: dict[str, Any]) -> str | None:
    """The head, then the unit up to the end of the copy that the guard first pushes; None if it never does."""
    head, unit = case["head"], case["unit"]
    tokens = tokenizer(head + unit * LEAD_IN_TOKENS, add_special_tokens=False).input_ids[:LEAD_IN_TOKENS]
    first = next(Guarded(tokenizer, case["prompt"]).lowered(tokens), None)
    if first is None:
        return None
    copies = -(-(len(tokenizer.decode(tokens[: first + 1])) - len(head)) // len(unit))
    return str(head + unit * copies).removesuffix(" ")


def run_on(model: Any, tokenizer: Any, prompt: str, begun: str, **options: Any) -> tuple[str, bool]:
    """What the model adds to a reply that has `begun`, under a bare processor, and whether it ends."""
    row = tokenizer(chat_text(tokenizer, prompt)).input_ids
    processor = safedecode.SafeLogitsProcessor(tokenizer, **options)
    processor(torch.tensor([row]), torch.zeros(1, len(tokenizer)))
    ids = torch.tensor([row + tokenizer(begun).input_ids])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=FREE_TOKENS,
        logits_processor=LogitsProcessorList([processor]),
    )
    added = output[0, ids.shape[1] :].tolist()
    return tokenizer.decode(added, skip_special_tokens=True), tokenizer.eos_token_id in added


def begins_with_json(text: str) -> bool:
    try:
        json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError:
        return False
    return True


def forced_loops(_: Any, arguments: argparse.Namespace) -> None:
    """SmolLM2-135M is led into a loop, and must leave it in place with its JSON whole."""
    warnings.simplefilter("ignore", safedecode.LoopWarning)
    model, tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    cases, left, whole = read_rows(CASES), 0, 0
    for case in cases:
        begun = lead_in(tokenizer, case)
        added, has_ended = run_on(model, tokenizer, case["prompt"], begun, **GUARD_ALONE) if begun else ("", False)
        has_left = bool(begun) and (has_ended or not ends_in_loop(f"{begun}{added}"))
        is_whole = case["json"] and begins_with_json(f"{begun}{added}")
        left, whole = left + has_left, whole + is_whole
        if arguments.show:
            print("  ", "ok" if has_left and is_whole == case["json"] else "FAILED", case["id"], repr(added))
    print(f"left {left} of {len(cases)}, JSON whole {whole} of {sum(case['json'] for case in cases)}", flush=True)


class Row(BaseModel):
    id: int
    label: Literal["positive", "negative"]


FORMS: dict[str, tuple[str, dict[str, Any]]] = {
    "text": ("Give its number and its label.", {}),
    "JSON": ('Answer with a JSON array on one line, of objects with the keys "id" and "label".', {"schema": list[Row]}),
}


def labels(_: Any, arguments: argparse.Namespace) -> None:
    """granite labels lists whose items all deserve one label."""
    model, tokenizer = load("ibm-granite/granite-4.0-350m")
    for count in (16, 60):
        listed = "".join(f"\n{number}. {review}" for number, review in enumerate(reviews(count), 1))
        request = f"Label each of these {count} reviews as positive or negative."
        prompts = [f"{request} {wanted}{listed}" for wanted, _ in FORMS.values() for _ in range(2)]
        rows = [{"policy": Policy(loop_guard=on), **options} for _, options in FORMS.values() for on in (True, False)]
        batch = Batch(host_of(model, tokenizer), prompts, {"max_new_tokens": 25 * count}, rows)
        results = [answer.result for answer in batch.answer()]
        for form, on, off in zip(FORMS, results[::2], results[1::2], strict=True):
            verdict = "the same" if on.token_ids == off.token_ids else "DIFFERENT"
            labels = len(re.findall("positive|negative", on.text.lower()))
            print(f"{count} items as {form}: {verdict}, {labels} labels, {on.finish_reason}", flush=True)
            if arguments.show:
                print(repr(on.text))


def repeated_share(texts: list[str]) -> float:
    """Of the 4-grams of words, those that have occurred before in their text."""
    words = [re.findall(r"[^\W_]+(?:['’][^\W_]+)*", text.lower()) for text in texts]
    grams = [[tuple(each[at : at + 4]) for at in range(len(each) - 3)] for each in words]
    return 1 - sum(len(set(each)) for each in grams) / sum(map(len, grams))


def openings(_: Any, arguments: argparse.Namespace) -> None:
    """gpt2 goes on from openings for 256 tokens."""
    model, tokenizer = load("openai-community/gpt2")
    prompts = OPENINGS.read_text(encoding="utf-8").splitlines()
    settings: dict[str, dict[str, Any]] = {
        "no guard, no penalty": {**GUARD_ALONE, "loop_guard": False},
        "the guard alone": GUARD_ALONE,
        "the defaults": {},
    }
    print("| setting | repeated 4-grams | mean length | shortest | full length | rewound |")
    for name, options in settings.items():
        results = safedecode.generate(model, tokenizer, prompts, max_new_tokens=256, **options)
        share = repeated_share([result.text for result in results])
        lengths = [len(result.token_ids) for result in results]
        sizes = f"{statistics.mean(lengths):.0f} | {min(lengths)} | {lengths.count(256)}"
        print(f"| {name} | {share:.1%} | {sizes} | {sum(bool(each.discarded) for each in results)} |")
        for prompt, result in zip(prompts, results, strict=True) if arguments.show else ():
            print(f"   {prompt!r} {result.text!r}")


PARTS = {"forced": forced_loops, "labels": labels, "openings": openings}
