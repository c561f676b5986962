"""Tokens evaluated, beside those needed: the distinct beginnings of all the rows that were decoded."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from harness.replay import read_rows
from safedecode._api.answering import Batch, host_of
from safedecode._hosts.decoding.cache import SlotCache
from .ours import Ours, load

Messages = list[dict[str, Any]]
Ask = Callable[..., list[Messages]]


def a_chat(ask: Ask, questions: list[str], system: str) -> None:
    messages: Messages = []
    for question in questions[:20]:
        (messages,) = ask([[*messages, {"role": "user", "content": question}]])


def a_batch(ask: Ask, questions: list[str], system: str) -> None:
    ask([_under(system, question) for question in questions[:8]])


def samples(ask: Ask, questions: list[str], system: str) -> None:
    ask([[{"role": "user", "content": " ".join(questions[:3])}]] * 4, do_sample=True, seed=1)


def new_questions(ask: Ask, questions: list[str], system: str) -> None:
    for question in questions[:4]:
        ask([_under(system, question)])


def _under(system: str, question: str) -> Messages:
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def count(loaded: tuple[Any, Any], use: Callable[..., None], questions: list[str]) -> tuple[int, int]:
    evaluate = SlotCache.evaluate
    evaluated = 0
    tree: dict[int, Any] = {}
    needed = 0

    def counting(cache: SlotCache, chunks: Any, queries: Any) -> Any:
        nonlocal evaluated
        evaluated += sum(len(chunk.tokens) for chunk in chunks)
        return evaluate(cache, chunks, queries)

    def ask(prompts: list[Messages], **options: Any) -> list[Messages]:
        nonlocal needed
        answers = Batch(host_of(*loaded), prompts, {"max_new_tokens": 16, **options}).answer()
        for answer in answers:
            node = tree
            for token in (answer.job.tokens + answer.reply.ids)[:-1]:
                needed += token not in node
                node = node.setdefault(token, {})
        return [[*prompt, answer.result.message] for prompt, answer in zip(prompts, answers, strict=True)]

    Ours(*loaded).forget()
    with mock.patch.object(SlotCache, "evaluate", counting):
        use(ask, questions, "Earlier problems:\n" + "\n".join(questions[20:37]))
    return evaluated, needed


def report(name: str, shared: Path) -> None:
    loaded = load(name)
    questions = [row["question"] for row in read_rows(shared / "data/gsm8k.jsonl")]
    for use in (a_chat, a_batch, samples, new_questions):
        evaluated, needed = count(loaded, use, questions)
        print(f"{use.__name__}: {evaluated:,} / {needed:,} = {evaluated / needed:.2f}", flush=True)
