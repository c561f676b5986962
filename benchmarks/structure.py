"""Which tokens of real answers, programs and tool calls are lowered, and the most that a true token loses.

markdown-it-py and Pygments judge what is structure; safedecode's own reader has no say in it.
Run as `python -m benchmarks.structure [--shared DIR]`.
"""

import argparse
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from markdown_it import MarkdownIt
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, String
from pygments.util import ClassNotFound
from transformers import AutoTokenizer, RepetitionPenaltyLogitsProcessor

import safedecode
from harness.replay import STRONG, chat_text, read_rows, replay
from safedecode._policy.checks import ROLES

STRUCTURE, PROSE, OTHER = "structure", "prose", "other"
# The judge's own list, kept apart from the product's.
STOPWORDS = frozenset(
    """a about above after again against all am an and any are as at be because been before being below between
    both but by can could did do does down during each few for from had has have he her here him his how i if
    in into is it its may me more most must my no nor not of off on once only or other our out over own same
    she should so some such than that the their them then there these they this those through to too under
    until up very was we were what when where which while who whom why will with would you your""".split()
)
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALL_BUT_WORKING = [role for role in ROLES if role != "working"]


def judge_code(code: str, language: str) -> list[str]:
    try:
        lexer = get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return [OTHER] * len(code)
    kinds = [OTHER] * len(code)
    for at, kind, text in lexer.get_tokens_unprocessed(code):
        if kind not in Comment and kind not in String and not (language == "json" and text.startswith('"')):
            kinds[at : at + len(text)] = [STRUCTURE] * len(text)
    return kinds


def judge_markdown(text: str) -> list[str]:
    if text.lstrip()[:1] in "[{":
        return judge_code(text, "json")
    starts = [0, *(match.end() for match in re.finditer("\n", text)), len(text)]
    kinds = [PROSE] * len(text)
    for span in re.finditer(r"(`+)[^`\n]+\1", text):
        kinds[span.start() : span.end()] = [STRUCTURE] * len(span[0])
    for block in MarkdownIt().parse(text):
        if block.map and block.type in ("fence", "code_block"):
            start, end = starts[block.map[0]], starts[block.map[1]]
            body = starts[block.map[0] + 1] if block.type == "fence" else start
            kinds[start:end] = [STRUCTURE] * (body - start) + judge_code(
                text[body:end], (block.info.split() or [""])[0]
            )
    return kinds


def documents(shared: Path) -> Iterator[tuple[str, str, list[str]]]:
    """A prompt, its reply, and the judges' verdict on each character of the reply."""
    for row in read_rows(shared / "data/answers.jsonl"):
        yield row["prompt"], row["answer"], judge_markdown(row["answer"])
    for row in read_rows(shared / "data/humaneval.jsonl"):
        program = row["prompt"] + row["canonical_solution"]
        yield "Complete this function:\n" + row["prompt"], program, judge_code(program, "python")
    for row in read_rows(shared / "data/tools.jsonl"):
        calls = json.dumps(row["calls"])
        yield f"Tools: {json.dumps(row['functions'])}\n{row['question']}", calls, judge_code(calls, "json")


def tally(
    tokenizer: Any, prompt: str, reply: str, kinds: list[str], processor: Any = None, **options: Any
) -> Iterator[tuple[str, Any]]:
    """Each structural token and each repeat of a content word, by kind."""
    words = {match.start(): match[0].lower() for match in re.finditer(r"(?<![\w'’/.\\-])[A-Za-z]+(?![\w'’])", reply)}
    held, seen = set(re.findall(r"[a-z]+", prompt.lower())), set()
    for token in replay(tokenizer, chat_text(tokenizer, prompt), reply, processor, **STRONG, **options):
        text = reply[token.start : token.end]
        kind, word = set(kinds[token.start : token.end]), words.get(token.end - len(text.lstrip(" ")), "")
        if kind == {STRUCTURE} or (kind == {PROSE} and (word in STOPWORDS or not re.search(r"\w", text))):
            yield STRUCTURE, token
        elif kind == {PROSE} and len(word) > 2 and word not in held:
            if (token.id, word) in seen:
                yield "repeat", token
            seen.add((token.id, word))


def lowered_shares(
    tokenizer: Any, shared: Path, processor: Any = None, every: int = 1, **options: Any
) -> dict[str, tuple[int, int]]:
    total, lowered = Counter[str](), Counter[str]()
    for document in list(documents(shared))[::every]:
        for kind, token in tally(tokenizer, *document, processor, **options):
            total[kind] += 1
            lowered[kind] += token.loss > 0
    return {kind: (lowered[kind], total[kind]) for kind in total}


def largest_losses(tokenizer: Any, shared: Path) -> list[float]:
    """For each honest reply, the most that the default penalty takes from one of its tokens."""
    return [
        max(
            token.loss
            for token in replay(tokenizer, chat_text(tokenizer, row["prompt"]), row["reply"], loop_guard=False)
        )
        for row in read_rows(shared / "data/honest.jsonl")
    ]


def mode_share(texts: list[str], mode: str) -> float:
    spans = (span for text in texts for span in safedecode.classify(text))
    return sum(span.end - span.start for span in spans if span.mode == mode) / sum(map(len, texts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, default=Path("../shared"))
    shared = parser.parse_args().shared
    programs = [row["prompt"] + row["canonical_solution"] for row in read_rows(shared / "data/humaneval.jsonl")]
    calls = [json.dumps(row["calls"]) for row in read_rows(shared / "data/tools.jsonl")]
    print(f"unfenced programs read as code: {mode_share(programs, 'code'):.2%}")
    print(f"unfenced tool calls read as json: {mode_share(calls, 'json'):.2%}")
    ways: dict[str, dict[str, Any]] = {
        "safedecode": {},
        "less working": {"protect": ALL_BUT_WORKING},
        "transformers": {"processor": RepetitionPenaltyLogitsProcessor(1.3)},
    }
    for source in (SMOLLM2, shared / "tokenizers/qwen", shared / "tokenizers/mistral"):
        tokenizer = AutoTokenizer.from_pretrained(source)
        print(Path(source).name)
        for name, way in ways.items():
            for kind, (lowered, total) in lowered_shares(tokenizer, shared, **way).items():
                print(f"  {name:12} {kind:9} lowered {lowered:6} of {total:6} = {lowered / total:.3%}")
    losses = largest_losses(AutoTokenizer.from_pretrained(shared / "tokenizers/qwen"), shared)
    print(f"the default takes at most {max(losses):.2f} from a token of {len(losses)} honest replies")


if __name__ == "__main__":
    main()
