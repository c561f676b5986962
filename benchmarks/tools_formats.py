"""Tool calls in every chat template that can be bound, with no model.

    python -m benchmarks.tools_formats --templates FOLDER

Each case of `tools.jsonl` is written twice in each format. With random scores, a call required and a budget of a few
tokens more than the shortest call, every call must be valid. With scores that prefer the right calls, as the template
itself renders them, the reply must come out unchanged. Markers are control tokens in even cases and text in odd ones.

Every template is also taken through two whole turns of an agent, and whatever goes wrong in them is printed.
"""

import argparse
import json
import re
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import jsonschema
from transformers import AutoTokenizer

from harness.calling import Conversation, at_random, reply_with_calls, scripted, two_turn_faults, with_template
from safedecode import SchemaError
from safedecode._chat import ChatFormat
from safedecode._vocabulary import Vocabulary

MOST_SLACK = 24  # tokens beyond the shortest call


def shortest_budget(vocabulary: Vocabulary, tools: list[Any]) -> int:
    try:
        Conversation(vocabulary, tools, budget=0, choice="required")
    except SchemaError as error:
        return int(re.findall(r"max_new_tokens=(\d+)", str(error))[0])
    raise AssertionError("a budget of 0 was taken")


def is_valid_at_random(vocabulary: Vocabulary, case: dict[str, Any], seed: int) -> bool:
    budget = shortest_budget(vocabulary, case["functions"]) + seed % MOST_SLACK
    guide = Conversation(vocabulary, case["functions"], budget=budget, choice="required")
    guide = guide.write(at_random(vocabulary, seed)).guide
    schemas = {tool["name"]: jsonschema.Draft202012Validator(tool["parameters"]) for tool in case["functions"]}
    fits = [schemas[call.name].is_valid(call.arguments) for call in guide.calls]
    return bool(guide.outcome().valid and fits and all(fits))


def is_unchanged(vocabulary: Vocabulary, case: dict[str, Any]) -> bool:
    syntax = ChatFormat.of(vocabulary).require_call_syntax()
    calls = [(call["name"], call["arguments"]) for call in case["calls"]][: None if syntax.between else 1]
    conversation = Conversation(vocabulary, case["functions"], budget=4096)
    text = reply_with_calls(vocabulary, calls, conversation.reader)
    guide = conversation.write(scripted(vocabulary, text)).guide
    made = [(call.name, call.arguments) for call in guide.calls]
    return conversation.text == text.partition("</s>")[0] and made == calls and not guide.outcome().forced


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--templates", type=Path, required=True, help="a folder of .jinja files")
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="the folder of public data")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the ordinary tokens")
    parser.add_argument("--cases", type=int, default=50)
    parser.add_argument("--only", default="", help="a pattern for the templates' names")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    base = Vocabulary.of(AutoTokenizer.from_pretrained(arguments.tokenizer))
    lines = (arguments.shared / "data/tools.jsonl").read_text(encoding="utf-8").splitlines()
    cases = [json.loads(line) for line in lines[: arguments.cases]]
    seen, totals = set(), Counter[str]()
    for path in sorted(path for path in arguments.templates.glob("*.jinja") if re.search(arguments.only, path.stem)):
        template = path.read_text(encoding="utf-8")
        vocabularies = [with_template(base, template, controls=controls) for controls in (True, False)]
        try:
            syntax = ChatFormat.of(vocabularies[0]).require_call_syntax()
        except SchemaError as error:
            totals["refused"] += 1
            print(f"{path.stem}: {error}")
            continue
        faults = dict.fromkeys(fault for vocabulary in vocabularies for fault in two_turn_faults(vocabulary))
        totals.update({"bound": 1, "two turns": not faults})
        for fault in faults:
            print(f"{path.stem}: {fault}")
        if syntax not in seen and cases:
            seen.add(syntax)
            valid = sum(is_valid_at_random(vocabularies[at % 2], case, at) for at, case in enumerate(cases))
            same = sum(is_unchanged(vocabularies[at % 2], case) for at, case in enumerate(cases))
            totals.update(formats=1, cases=len(cases), valid=valid, unchanged=same)
            print(f"{path.stem}: {valid} valid at random, {same} unchanged, of {len(cases)}", flush=True)
    print(dict(totals))


if __name__ == "__main__":
    main()
