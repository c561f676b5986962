"""A full server's requests: real prompts, real replies, and the steps that write them a token at a time."""

import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import safedecode
from harness.replay import STRONG, chat_text, read_rows
from harness.vllm_engine import Engine, Params, StructuredOutputs, context_of
from safedecode._hosts.tensors import upload

MAX_LENGTH = 8192
SCHEMA = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}


class Exchange(NamedTuple):
    prompt: list[int]
    reply: list[int]
    schema: object = None


def chats(tokenizer: Any, shared: Path, *names: str) -> list[Exchange]:
    """Whole exchanges, as they were logged."""
    rows = [row for name in names for row in read_rows(shared / "data" / name)]
    texts = ((chat_text(tokenizer, row["prompt"]), row.get("reply") or row["answer"]) for row in rows)
    pairs = (tokenizer(list(pair), verbose=False).input_ids for pair in texts)
    return [Exchange(prompt, reply[: MAX_LENGTH - len(prompt)]) for prompt, reply in pairs if len(prompt) < MAX_LENGTH]


def prose(tokenizer: Any, shared: Path, count: int, length: int, *, quoted: bool = False) -> list[Exchange]:
    """Replies of one length, cut from the prose of real answers: the slow case, since code is mostly protected."""
    answers = [row["answer"] for row in read_rows(shared / "data/answers.jsonl")]
    spans = ((answer, span) for answer in answers for span in safedecode.classify(answer) if span.mode == "prose")
    text = "\n\n".join(answer[span.start : span.end] for answer, span in spans)
    if quoted:
        text = json.dumps(text.replace('"', "").replace("\\", "").replace("\n", " "), ensure_ascii=False)[1:-1]
    prompt = tokenizer(chat_text(tokenizer, "Answer each question in turn.")).input_ids
    tokens, head = tokenizer(text, verbose=False).input_ids, tokenizer('{"answer": "' * quoted).input_ids
    words = [at for at, name in enumerate(tokenizer.convert_ids_to_tokens(tokens)) if name.startswith("Ġ")]
    starts = (words[row * len(words) // count] for row in range(count))
    bodies = (itertools.islice(itertools.cycle(tokens), at, at + length - len(head)) for at in starts)
    return [Exchange(prompt, [*head, *body], SCHEMA if quoted else None) for body in bodies]


class Traffic:
    """Keeps every slot busy. A step commits one token of each reply; its drafts have rows too, and are rejected."""

    def __init__(self, engine: Engine, exchanges: list[Exchange], hosts: list[Any], drafts: int = 0) -> None:
        self._engine, self._waiting, self._hosts, self._drafts = engine, itertools.cycle(exchanges), hosts, drafts
        self._slots = np.arange(len(engine.states.prompt_len.np))
        self.lengths, self._ends = np.zeros_like(self._slots), np.zeros_like(self._slots)
        self.arrivals: list[Exchange] = []  # in the last step

    def fill(self, shares: Any) -> Any:
        """The first step, at which each reply has come as far as its share of the way."""
        for slot, share in zip(self._slots.tolist(), np.broadcast_to(shares, self._slots.shape), strict=True):
            written = int(share * len(self._admit(slot).reply))
            self.lengths[slot] += written
        return self._context()

    def step(self) -> Any:
        self.lengths += 1
        self.arrivals = [self._admit(slot) for slot in np.flatnonzero(self.lengths >= self._ends).tolist()]
        return self._context()

    def _admit(self, slot: int) -> Exchange:
        prompt, reply, schema = exchange = next(self._waiting)
        self._engine.write(slot, len(prompt), len(prompt), prompt + reply)
        self.lengths[slot], self._ends[slot] = len(prompt), len(prompt) + len(reply) - self._drafts
        outputs = None if schema is None else StructuredOutputs(schema)
        eos = self._engine.tokenizer.eos_token_id
        for host in self._hosts:
            host.add_request(slot, Params(extra_args=dict(STRONG), structured_outputs=outputs, eos_token_id=eos))
        return exchange

    def _context(self) -> Any:
        height = 1 + self._drafts
        slots, offsets = self._slots.repeat(height), np.tile(np.arange(height), len(self._slots))
        layout = np.stack([slots, offsets, self.lengths[slots] - 1 + offsets])
        slots, offsets, positions = upload(layout, self._engine.device)
        inputs = self._engine.states.all_token_ids.gpu[slots, positions]
        return context_of(self._slots, self.lengths + self._drafts, slots, offsets, positions, inputs)
