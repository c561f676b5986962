"""The peer on a GGUF: a greedy loop over `llama_decode`, with no constraint."""

from pathlib import Path
from typing import Any

import llama_cpp as llama

from safedecode._hosts.llama_cpp.tokenizer import Weights
from .cases import Case


class Bare:
    def __init__(self, path: Path, tokenizer: Any) -> None:
        self._weights = Weights(path)
        self._tokenizer = tokenizer
        parameters = llama.llama_context_default_params()
        parameters.n_ctx = 2048
        parameters.n_threads = parameters.n_threads_batch = 1
        self._context = llama.llama_init_from_model(self._weights.model, parameters)
        self._sampler = llama.llama_sampler_init_greedy()

    def forget(self) -> None:
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)

    def __call__(self, case: Case) -> str:
        pending = self._tokenizer.apply_chat_template(case.messages, tools=case.tools, add_generation_prompt=True)
        reply: list[int] = []
        while len(reply) < case.budget:
            tokens = (llama.llama_token * len(pending))(*pending)
            llama.llama_decode(self._context, llama.llama_batch_get_one(tokens, len(pending)))
            pending = [llama.llama_sampler_sample(self._sampler, self._context, -1)]
            if llama.llama_vocab_is_eog(self._weights.vocab, pending[0]):
                break
            reply += pending
        return self._tokenizer.decode(reply)
