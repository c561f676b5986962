"""Tool calls in every chat template that can be bound, with no model.

    python -m benchmarks.tools_formats --templates FOLDER

Each case of `tools.jsonl` is written twice in each format. With random scores, a call required and a budget of a few
tokens more than the shortest call, every call must be valid. With scores that prefer the right calls, as the template
itself renders them, the reply must come out unchanged. Markers are control tokens in even cases and text in odd ones.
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

from harness.calling import Conversation, at_random, scripted, with_template
from safedecode import SchemaError
from safedecode._chat import ChatFormat
from safedecode._tools.messages import MessageShape, assistant_message
from safedecode._tools.syntax import learn_syntax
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
    syntax, chat = vocabulary.table(learn_syntax), ChatFormat.of(vocabulary)
    calls = [(call["name"], call["arguments"]) for call in case["calls"]][: None if syntax.between else 1]
    conversation = Conversation(vocabulary, case["functions"], budget=4096)
    message = assistant_message(
        "", [(*call, f"call0000{at}") for at, call in enumerate(calls)], syntax.shape or MessageShape()
    )
    text = chat.reply_of(message, conversation.shown) if syntax.shape else syntax.write(calls)
    text = (text or "").rpartition(chat.reply.reasoning_closer.strip() or "\0")[2]
    reader = conversation.reader
    if reader.part == "reasoning":
        text = reader.to_content.removesuffix(chat.reply.content_opener) + text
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
            syntax = vocabularies[0].table(learn_syntax)
        except SchemaError as error:
            totals["refused"] += 1
            print(f"{path.stem}: {error}")
            continue
        totals["bound"] += 1
        if syntax not in seen:
            seen.add(syntax)
            valid = sum(is_valid_at_random(vocabularies[at % 2], case, at) for at, case in enumerate(cases))
            same = sum(is_unchanged(vocabularies[at % 2], case) for at, case in enumerate(cases))
            totals.update(formats=1, cases=len(cases), valid=valid, unchanged=same)
            print(f"{path.stem}: {valid} valid at random, {same} unchanged, of {len(cases)}", flush=True)
    print(dict(totals))


if __name__ == "__main__":
    main()
