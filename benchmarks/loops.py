"""Leads SmolLM2-135M into a loop, lets it run greedily, and checks that it leaves with its JSON whole.

Run as `python -m benchmarks.loops [--show]`.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessorList

import safedecode
from harness.looping import ends_in_loop
from harness.replay import chat_text

CASES = Path(__file__).parent.parent / "tests/cases"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FREE_TOKENS = 130


def lead_in(case: dict[str, Any]) -> str:
    return str(case["head"] + case["unit"] * case["times"]).removesuffix(" ")


def run_cases(model: Any, tokenizer: Any, cases: list[dict[str, Any]], **options: Any) -> list[tuple[str, bool]]:
    """Each reply, lead-in and all, and whether it ended. Every row has a processor, which has seen its prompt."""
    prompts = [tokenizer(chat_text(tokenizer, case["prompt"])).input_ids for case in cases]
    rows = [prompt + tokenizer(lead_in(case)).input_ids for prompt, case in zip(prompts, cases, strict=True)]
    inputs = tokenizer.pad({"input_ids": rows}, padding_side="left", return_tensors="pt")
    pads = [inputs.input_ids.shape[1] - len(row) for row in rows]
    processors = [safedecode.SafeLogitsProcessor(tokenizer, **options) for _ in cases]
    for processor, prompt in zip(processors, prompts, strict=True):
        processor(torch.tensor([prompt]), torch.zeros(1, len(tokenizer)))

    def step(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.cat(
            [each(ids[at : at + 1, pads[at] :], scores[at : at + 1]) for at, each in enumerate(processors)]
        )

    output = model.generate(**inputs, max_new_tokens=FREE_TOKENS, logits_processor=LogitsProcessorList([step]))
    replies = [row[pad + len(prompt) :] for row, pad, prompt in zip(output.tolist(), pads, prompts, strict=True)]
    return [(tokenizer.decode(reply, skip_special_tokens=True), tokenizer.eos_token_id in reply) for reply in replies]


def has_left(text: str, has_ended: bool) -> bool:
    return has_ended or not ends_in_loop(text)


def begins_with_json(text: str) -> bool:
    try:
        json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--show", action="store_true", help="print what the model wrote after each lead-in")
    parser.add_argument("--only", help="run one setting")
    arguments = parser.parse_args()
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(MODEL),
    )
    settings: dict[str, dict[str, Any]] = {
        "none": {"repetition_penalty": 1.0, "loop_guard": False},
        "default": {},
        "guard": {"repetition_penalty": 1.0},
        "faithful": {"policy": "faithful"},
    }
    for name in ("loops.jsonl", "more_loops.jsonl"):
        cases = [json.loads(line) for line in (CASES / name).read_text(encoding="utf-8").splitlines()]
        for setting in [arguments.only] if arguments.only else settings:
            replies = run_cases(model, tokenizer, cases, **settings[setting])
            left = [has_left(*reply) for reply in replies]
            whole = {at: begins_with_json(replies[at][0]) for at, case in enumerate(cases) if case["json"]}
            print(
                f"{name} {setting}: left {sum(left)} of {len(left)}, JSON whole {sum(whole.values())} of {len(whole)}"
            )
            for at, case in enumerate(cases if arguments.show else []):
                verdict = "ok" if left[at] and whole.get(at, True) else "FAILED"
                print(f"  {verdict} {case['id']}: {replies[at][0][len(lead_in(case)) :]!r}")


if __name__ == "__main__":
    main()
