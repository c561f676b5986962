"""How soon a reply is whole, beside the peers, which take turns with us on one thread. The prompt's time counts.

python -m benchmarks.replies transformers [--model NAME]    # needs guidance
python -m benchmarks.replies gguf --model MODEL.gguf
python -m benchmarks.replies passes [--model NAME]          # tokens a pass, if every pass cost the same
python -m benchmarks.replies commands --model MODEL.gguf    # whole commands, with their start
python -m benchmarks.replies reuse [--model NAME]           # tokens evaluated, and needed
python -m benchmarks.replies server --earlier CHECKOUT      # four clients, beside an earlier version
"""

import argparse
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import safedecode
from safedecode._hosts.decoding.costs import PassCosts
from . import commands, reuse, server
from .cases import Case, cases_by_kind
from .ours import Ours, load


def on_transformers(name: str) -> dict[str, Any]:
    import torch

    from . import peers

    torch.set_num_threads(1)
    contenders = {}
    for label, packed in (("", False), (", packed", True)):
        loaded = safedecode.load(name, packed=packed)
        contenders[f"safedecode{label}"] = Ours(*loaded)
        contenders[f"transformers{label}"] = peers.Plain(*loaded)
        contenders[f"prompt lookup{label}"] = peers.Plain(*loaded, prompt_lookup_num_tokens=10)
        # These change the tokenizer that they are given.
        contenders[f"outlines{label}"] = peers.Outlines(loaded[0], _tokenizer(name))
        contenders[f"guidance{label}"] = peers.Guidance(loaded[0], _tokenizer(name))
    return contenders


def on_gguf(path: str) -> dict[str, Any]:
    from .bare import Bare

    model, tokenizer = safedecode.load(path, threads=1)
    return {"safedecode": Ours(model, tokenizer), "llama.cpp": Bare(Path(path), tokenizer)}


def race(contenders: dict[str, Any], kind: str, cases: list[Case], warm_up: Case, tokenizer: Any) -> None:
    """Prints each contender's mean time and tokens, and the best peer's time over ours."""
    if "transformers" in contenders and kind != "prose":  # elsewhere prompt lookup is its quicker form
        contenders = {name: each for name, each in contenders.items() if not name.startswith("transformers")}
    entered = {name: answer for name, answer in contenders.items() if answer(warm_up) is not None}
    seconds: Counter[str] = Counter()
    tokens: Counter[str] = Counter()
    for case in cases:
        for name, answer in entered.items():
            answer.forget()
            began = time.process_time()
            reply = answer(case)
            seconds[name] += time.process_time() - began
            tokens[name] += len(tokenizer.encode(reply, add_special_tokens=False))
    print(f"{kind}, {len(cases)} prompts")
    for name in entered:
        print(f"  {name:<22} {seconds[name] / len(cases):6.2f} s {tokens[name] / len(cases):5.0f} tokens")
    peers = [name for name in entered if not name.startswith("safedecode")]
    groups = {"peer": [name for name in peers if "packed" not in name]}
    groups["packed peer"] = [name for name in peers if "packed" in name]
    for ours in sorted(entered.keys() - peers):
        for label, group in groups.items():
            if group and (label == "peer" or "packed" in ours):
                best = min(group, key=seconds.__getitem__)
                print(f"  best {label} ({best}) / {ours} = {seconds[best] / seconds[ours]:.2f}", flush=True)


def count_passes(ours: Ours, kind: str, cases: list[Case], tokenizer: Any) -> None:
    """Prints tokens a pass, with the loop told that a pass costs the same at any length."""
    note_pass = PassCosts.note_pass
    sizes = []

    def note_flat_pass(costs: PassCosts, size: int, seconds: float) -> None:
        sizes.append(size)
        note_pass(costs, size, 1.0)

    with mock.patch.object(PassCosts, "note_pass", note_flat_pass):
        tokens = sum(len(tokenizer.encode(ours(case), add_special_tokens=False)) + 1 for case in cases)
    print(f"{kind}: {tokens} tokens in {len(sizes)} passes = {tokens / len(sizes):.2f}", flush=True)


def _tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["transformers", "gguf", "commands", "passes", "reuse", "server"])
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--shared", type=Path, default=Path("../shared"))
    parser.add_argument("--rows", choices=["tune", "report"], default="report")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--kinds", nargs="+", help="these kinds of prompt alone")
    parser.add_argument("--only", nargs="+", help="these contenders alone")
    parser.add_argument("--earlier", type=Path, help="for server: a checkout of the version to compare with")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    cases = cases_by_kind(arguments.shared, arguments.rows, arguments.prompts)
    cases = {kind: cases[kind] for kind in arguments.kinds or cases}
    if arguments.part == "commands":
        commands.report(arguments.model, arguments.shared)
        return
    if arguments.part == "reuse":
        reuse.report(arguments.model, arguments.shared)
        return
    if arguments.part == "server":
        server.report(arguments.model, arguments.earlier, [case.messages for case in cases["prose"]])
        return
    if arguments.part == "passes":
        model, tokenizer = load(arguments.model)
        for kind in cases:
            count_passes(Ours(model, tokenizer), kind, cases[kind], tokenizer)
        return
    contenders = on_gguf(arguments.model) if arguments.part == "gguf" else on_transformers(arguments.model)
    tokenizer = contenders["safedecode"].tokenizer
    contenders = {name: contenders[name] for name in arguments.only or contenders}
    warm_ups = cases_by_kind(arguments.shared, "tune", arguments.prompts + 1)
    for kind in cases:
        race(contenders, kind, cases[kind], warm_ups[kind][-1], tokenizer)


if __name__ == "__main__":
    main()
