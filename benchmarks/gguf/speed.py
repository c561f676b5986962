"""Tokens a second, beside a bare greedy loop over `llama_decode`, taking turns on one thread."""

import time
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
from pydantic import BaseModel

import safedecode
from benchmarks.quality.tasks import all_tasks
from safedecode._api.answering import Batch
from safedecode._hosts.llama_cpp.tokenizer import Weights

PROMPTS = 6


class Person(BaseModel):
    name: str
    age: int
    job: str
    city: str


class Bare:
    def __init__(self, path: Path) -> None:
        self.weights, parameters = Weights(path), llama.llama_context_default_params()
        parameters.n_ctx, parameters.n_threads, parameters.n_threads_batch = 2048, 1, 1
        self.context = llama.llama_init_from_model(self.weights.model, parameters)
        self.sampler = llama.llama_sampler_init_greedy()

    def run(self, tokens: list[int], budget: int) -> tuple[int, float, float]:
        """The reply's tokens, the processor seconds until the first, and those in all."""
        llama.llama_memory_clear(llama.llama_get_memory(self.context), False)
        times = [time.process_time()]
        while len(times) <= budget and (len(times) == 1 or not llama.llama_vocab_is_eog(self.weights.vocab, tokens[0])):
            array = (llama.llama_token * len(tokens))(*tokens)
            llama.llama_decode(self.context, llama.llama_batch_get_one(array, len(tokens)))
            tokens = [llama.llama_sampler_sample(self.sampler, self.context, -1)]
            times.append(time.process_time())
        return len(times) - 1, times[1] - times[0], times[-1] - times[0]


def ours(model: Any, prompt: str, **options: Any) -> tuple[int, float, float]:
    for slot in model._context.held:  # the peer evaluates the whole prompt too
        model._context._keep(slot, [])
    times = [time.process_time()]
    (answer,) = Batch(model, [prompt], options).answer(lambda: times.append(time.process_time()))
    return len(answer.reply.ids), times[1] - times[0], time.process_time() - times[0]


def report(path: Path, shared: Path) -> None:
    (model, tokenizer), bare, tasks = safedecode.load(path, threads=1), Bare(path), all_tasks(shared)
    for name, budget, options in (("prose", 128, {}), ("extraction", 220, {"schema": list[Person]})):
        ours(model, "Warm up.", max_new_tokens=30, **options)  # tables are built once for a tokenizer
        rows = []
        for case in tasks[name].part("report", PROMPTS).cases:
            tokens = tokenizer.apply_chat_template(
                [{"role": "user", "content": case.turns[0]}], add_generation_prompt=True
            )
            rows.append((ours(model, case.turns[0], max_new_tokens=budget, **options), bare.run(tokens, budget)))
        count, first, whole = np.sum(rows, axis=0).T
        after, overall = (count - PROMPTS) / (whole - first), count / whole
        print(f"{name}: {after[0]:.1f} / {after[1]:.1f} tokens a second after the first = {after[0] / after[1]:.2f}")
        print(f"  with the prompt's time: {overall[0]:.1f} / {overall[1]:.1f} = {overall[0] / overall[1]:.2f}")
