"""safedecode at its defaults, through `generate`. Like each peer, it begins every reply with an empty cache."""

from typing import Any

import safedecode
from .cases import Case


def load(name: str) -> tuple[Any, Any]:
    if name.endswith(".gguf"):
        return safedecode.load(name, threads=1)
    return safedecode.load(name, packed=True)


class Ours:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = model
        self.tokenizer = tokenizer

    @property
    def scheduler(self) -> Any:
        if hasattr(self._model, "scheduler"):
            return self._model.scheduler
        from safedecode._hosts.transformers.schedulers import scheduler_for

        return scheduler_for(self._model)

    def forget(self) -> None:
        self.scheduler.cache.clear()

    def __call__(self, case: Case) -> str:
        options = {"schema": case.schema, "tools": case.tools, "max_new_tokens": case.budget}
        return safedecode.generate(self._model, self.tokenizer, case.messages, **options).text
