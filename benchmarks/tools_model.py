"""Right tool calls of a real model: with no constraint, with safedecode's defaults, and with outlines.

    python -m benchmarks.tools_model [--cases 50] [--cache FILE]
    python -m benchmarks.tools_model --choice | --withheld

Decoding is greedy, and all three see the same prompt and are read by the same parser. outlines is given the model's
own format, as a regular expression around the tools' schemas. A constrained run is first replayed on the scores of
the free one, and is generated anew only if it would choose another token somewhere.

With --choice: whether the model calls a tool in 20 agent conversations, with a schema for its answer and without.
"""

import argparse
import copy
import json
import re
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jsonschema
import outlines
import torch
from outlines_core.json_schema import build_regex_from_schema
from transformers import AutoModelForCausalLM, AutoTokenizer

import safedecode
from harness.replay import read_rows

MODEL = "ibm-granite/granite-4.0-350m"
BUDGET, BATCH, KEPT_SCORES = 320, 10, 32
CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|$)", re.DOTALL)
# A request, the call that it needs, and that call's result. Each is tried before the call and after the result.
ERRANDS = [
    ("Where is order 4417?", "track_order", {"order": 4417}, "It is in Leeds, and arrives on Friday."),
    ("Has my order 902 left the warehouse?", "track_order", {"order": 902}, "It was delivered on Monday."),
    ("Cancel order 3150, please.", "cancel_order", {"order": 3150}, "Cancelled. The refund takes three days."),
    ("I no longer want order 77.", "cancel_order", {"order": 77}, "It has been sent, and cannot be cancelled."),
    ("Call me back on 555-0134.", "book_callback", {"phone": "555-0134"}, "Booked for 3 pm."),
    ("Have someone ring 020 7946 0018.", "book_callback", {"phone": "020 7946 0018"}, "Booked for tomorrow."),
    ("Do you have the blue kettle in stock?", "check_stock", {"product": "blue kettle"}, "12 in stock."),
    ("Is the oak desk available?", "check_stock", {"product": "oak desk"}, "Sold out until May."),
    ("What is your policy on returns?", "search_help", {"query": "returns"}, "Returns are free for 30 days."),
    ("How do I reset my password?", "search_help", {"query": "reset password"}, "Use the link on the login page."),
]
ANSWER = {
    "type": "object",
    "properties": {"reply": {"type": "string"}, "resolved": {"type": "boolean"}},
    "required": ["reply", "resolved"],
}

Case = dict[str, Any]


def fits(value: Any, wanted: Any) -> bool:
    """As BFCL compares values: texts less case, spaces and punctuation; each key of a dict lists what is right."""
    if isinstance(wanted, dict):
        return (
            isinstance(value, dict)
            and value.keys() <= wanted.keys()
            and all(any(fits(value.get(key, ""), one) for one in ones) for key, ones in wanted.items())
        )
    if isinstance(wanted, list):
        return isinstance(value, list) and len(value) == len(wanted) and all(map(fits, value, wanted))
    if isinstance(wanted, str) and isinstance(value, str):
        return re.sub(r"[ ,./_*^-]", "", value).lower() == re.sub(r"[ ,./_*^-]", "", wanted).lower()
    return bool(value == wanted)


def judge(text: str, case: Case) -> Counter[str]:
    schemas = {tool["name"]: jsonschema.Draft202012Validator(tool["parameters"]) for tool in case["functions"]}
    missing, counts = [next(iter(call.items())) for call in case["ground_truth"]], Counter[str]()
    for written in CALL.findall(text):
        counts["calls"] += 1
        try:
            name, arguments = (json.loads(written)[key] for key in ("name", "arguments"))
            counts["valid calls"] += schemas[name].is_valid(arguments)
        except (ValueError, KeyError, TypeError):
            continue
        if match := next((call for call in missing if call[0] == name and fits(arguments, call[1])), None):
            missing.remove(match)
            counts["right calls"] += 1
    counts["right cases"] += not missing and counts["calls"] == counts["right calls"]
    return counts


class Bench:
    def __init__(self) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        self._outlines = outlines.from_transformers(self.model, copy.deepcopy(self.tokenizer))

    def prompt(self, case: Case) -> str:
        tools = [{"type": "function", "function": tool} for tool in case["functions"]]
        options = {"tools": tools, "add_generation_prompt": True, "tokenize": False}
        return str(self.tokenizer.apply_chat_template(case["messages"], **options))

    def generate(self, cases: list[Case], processor: Callable[..., torch.Tensor]) -> list[list[int]]:
        inputs = self.tokenizer(list(map(self.prompt, cases)), padding=True, return_tensors="pt")
        rows = self.model.generate(**inputs, logits_processor=[processor], max_new_tokens=BUDGET, do_sample=False)
        eos, replies = self.tokenizer.eos_token_id, rows[:, inputs.input_ids.shape[1] :].tolist()
        return [reply[: reply.index(eos) + 1] if eos in reply else reply for reply in replies]

    def free_runs(self, cases: list[Case]) -> dict[str, Any]:
        """For each case: its tokens, and the best scores at each step with their ids."""
        steps = []
        replies = self.generate(cases, lambda _, scores: steps.append(scores.topk(KEPT_SCORES)) or scores)
        scores, ids = (torch.stack(each, 1) for each in zip(*steps, strict=True))
        return {case["id"]: (replies[row], scores[row], ids[row]) for row, case in enumerate(cases)}

    def constrained(self, case: Case, free: Any, make: Callable[[Case], Any]) -> list[int]:
        (tokens, best, ids), processor = free, make(case)
        prompt = self.tokenizer(self.prompt(case)).input_ids
        for at, token in enumerate(tokens):
            # No other token scored above the last that was kept.
            scores = torch.full((1, self.model.config.vocab_size), best[at, -1].item())
            scores[0, ids[at]] = best[at]
            if processor(torch.tensor([prompt + tokens[:at]]), scores).argmax() != token:
                processor.reset()
                return self.generate([case], processor)[0]
        return list(tokens)

    def safedecode(self, case: Case) -> Any:
        return safedecode.SafeLogitsProcessor(self.tokenizer, tools=case["functions"], max_new_tokens=BUDGET)

    def outlines(self, case: Case) -> Any:
        members = ({"name": {"const": tool["name"]}, "arguments": tool["parameters"]} for tool in case["functions"])
        calls = [{"type": "object", "properties": each, "required": list(each)} for each in members]
        call = rf"<tool_call>\n(?:{build_regex_from_schema(json.dumps({'anyOf': calls}))})\n</tool_call>"
        # outlines refuses a one-byte token after a whole match unless that is a match too, so the newline trails.
        return outlines.Generator(self._outlines, outlines.types.Regex(rf"(?:{call}\n?)+")).logits_processor


def compare_choices(bench: Bench) -> None:
    tools, conversations = {}, []
    for request, name, arguments, result in ERRANDS:
        properties = {key: {"type": "integer" if key == "order" else "string"} for key in arguments}
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        tools[name] = {"name": name, "description": name.replace("_", " ").capitalize(), "parameters": parameters}
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        asked = [{"role": "user", "content": request}]
        ran = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": result}]
        conversations += [asked, asked + ran]
    options = {"tools": list(tools.values()), "max_new_tokens": 48, "do_sample": False}
    without, under = (
        [
            bool(each.tool_calls or each.withheld_tool_calls)
            for each in safedecode.generate(bench.model, bench.tokenizer, conversations, **options, schema=schema)
        ]
        for schema in (None, ANSWER)
    )
    same = sum(one == other for one, other in zip(without, under, strict=True))
    print(f"calls with no schema: {sum(without)}; with one: {sum(under)}; the same choice in {same} of {len(without)}")


def count_withheld(cases: list[Case]) -> None:
    """Prints how many calls `generate` offers and withholds, and how many of each are right."""
    model, tokenizer = safedecode.load(MODEL, packed=True)
    totals = Counter[str]()
    for case in cases:
        result = safedecode.generate(model, tokenizer, case["messages"], tools=case["functions"], max_new_tokens=BUDGET)
        for kind, calls in (("offered", result.tool_calls), ("withheld", result.withheld_tool_calls)):
            written = (json.dumps({"name": call.name, "arguments": call.arguments}) for call in calls)
            counts = judge("".join(f"<tool_call>{call}</tool_call>" for call in written), case)
            totals += Counter({kind: counts["calls"], f"{kind} and right": counts["right calls"]})
        for call in result.withheld_tool_calls:
            print(case["id"], call.arguments, call.changes, flush=True)
        totals["replies with a conversion"] += result.attempts - 1
    print(dict(totals))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shared", type=Path, default=Path("../shared"), help="the folder of public data")
    parser.add_argument("--cases", type=int, default=50, help="how many, from the shortest calls up")
    parser.add_argument("--cache", type=Path, help="a file in which to keep the free runs")
    parser.add_argument("--only", choices=["no constraint", "safedecode", "outlines"])
    parser.add_argument("--choice", action="store_true", help="compare whether a call is made, with a schema and not")
    parser.add_argument("--withheld", action="store_true", help="count the right calls that are withheld")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.choice:
        compare_choices(Bench())
        return
    torch.compiler.set_stance("force_eager")  # outlines would spend a minute compiling its mask
    cases = sorted(read_rows(arguments.shared / "data/tools.jsonl"), key=lambda case: len(str(case["calls"])))
    cases = cases[: arguments.cases]
    if arguments.withheld:
        count_withheld(cases)
        return
    bench = Bench()
    free = torch.load(arguments.cache) if arguments.cache and arguments.cache.exists() else {}
    pending = [case for case in cases if case["id"] not in free]
    for at in range(0, len(pending), BATCH):
        free |= bench.free_runs(pending[at : at + BATCH])
        if arguments.cache:
            torch.save(free, arguments.cache)
    print(f"{len(cases)} cases, which ask for {sum(len(case['calls']) for case in cases)} calls")
    for name, make in (("no constraint", None), ("safedecode", bench.safedecode), ("outlines", bench.outlines)):
        if arguments.only not in (None, name):
            continue
        totals = Counter[str]()
        for case in cases:
            run = free[case["id"]]
            try:
                tokens = bench.constrained(case, run, make) if make else run[0]
            except ValueError:  # the schema is refused, so the user would do without
                tokens = run[0]
                totals["refused cases"] += 1
            totals += judge(bench.tokenizer.decode(tokens), case) + Counter({"changed replies": tokens != run[0]})
        print(name, dict(totals), flush=True)


if __name__ == "__main__":
    main()
