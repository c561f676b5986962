"""Feeds a known reply to a processor token by token, and says which of its tokens were lowered."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import safedecode
from safedecode._base.adjustment import Adjustment
from safedecode._base.changes import Override
from safedecode._hosts.scores import adjust_row

STRONG = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5}


class Token(NamedTuple):
    id: int
    start: int  # in characters of the reply
    end: int
    loss: float  # from a score of 1


def choose(guide: Any, scores: Any) -> tuple[int, Override | None]:
    """One greedy step under a guide's mask, as a host takes it."""
    adjustment, scores = Adjustment(), scores.astype("float32")
    guide.restrict(adjustment)
    override = adjust_row(scores, adjustment)
    return int(scores.argmax()), override


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]


def chat_text(tokenizer: Any, prompt: str) -> str:
    """The prompt as a user's turn; a tokenizer with no template gets its family's."""
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": prompt}]
        return str(tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True))
    if "<|im_start|>" in tokenizer.all_special_tokens or "<|im_start|>" in tokenizer.added_tokens_encoder:
        return f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    return f"[INST] {prompt} [/INST]"


def replay(tokenizer: Any, prompt_text: str, reply: str, processor: Any = None, **options: Any) -> list[Token]:
    import torch  # the rest of this module is for tests that run without it

    processor = processor or safedecode.SafeLogitsProcessor(tokenizer, **options)
    prompt = tokenizer(prompt_text, add_special_tokens=False).input_ids
    encoded = tokenizer(reply, add_special_tokens=False, return_offsets_mapping=True)
    row = torch.tensor([prompt + encoded.input_ids])
    scores = torch.ones(1, len(tokenizer))
    return [
        Token(token, start, end, 1 - processor(row[:, :at], scores)[0, token].item())
        for at, (token, (start, end)) in enumerate(
            zip(encoded.input_ids, encoded.offset_mapping, strict=True), len(prompt)
        )
    ]
