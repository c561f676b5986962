"""The peers on transformers. Each takes a case and returns its reply, or None if it has no way of its own for that."""

import contextlib
import json
from typing import Any
from unittest import mock

import guidance
import outlines
from transformers import Cache

from .cases import Case


class Plain:
    """transformers' `generate`, with no constraint."""

    def __init__(self, model: Any, tokenizer: Any, **keywords: Any) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self._keywords = keywords

    def prompt(self, case: Case) -> str:
        return self.tokenizer.apply_chat_template(
            case.messages, tools=case.tools, add_generation_prompt=True, tokenize=False
        )

    def forget(self) -> None:
        """It keeps nothing."""

    def __call__(self, case: Case) -> str | None:
        inputs = self.tokenizer(self.prompt(case), add_special_tokens=False, return_tensors="pt")
        ids = self.model.generate(**inputs, max_new_tokens=case.budget, **self._keywords)
        return self.tokenizer.decode(ids[0, inputs.input_ids.shape[1] :]).removesuffix(self.tokenizer.eos_token)


class Outlines(Plain):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(model, tokenizer)
        self._generator = outlines.from_transformers(model, tokenizer)

    def __call__(self, case: Case) -> str | None:
        if case.schema is None:
            return None
        chat = outlines.inputs.Chat(case.messages)
        return self._generator(chat, outlines.json_schema(case.schema), max_new_tokens=case.budget)


class Guidance(Plain):
    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(model, tokenizer)
        self._lm = guidance.models.Transformers(model, tokenizer, echo=False)

    def forget(self) -> None:
        engine = self._lm.engine
        engine._past_key_values = None
        engine._cached_token_ids = []

    def __call__(self, case: Case) -> str | None:
        if case.schema:
            grammar = guidance.json(schema=case.schema, max_tokens=case.budget, temperature=0)
        elif case.tools:
            grammar = self._calls(case.tools)
        else:
            return None
        prompt = self.prompt(case)
        with _cropping_to_a_length():
            return str(self._lm + prompt + grammar)[len(prompt) :]

    def _calls(self, tools: list[dict[str, Any]]) -> Any:
        """Returns a grammar of calls in Hermes' format, which granite uses."""
        calls = []
        for function in (tool["function"] for tool in tools):
            arguments = guidance.json(schema={"additionalProperties": False, **function["parameters"]}, temperature=0)
            calls.append(f'\n{{"name": {json.dumps(function["name"])}, "arguments": ' + arguments + "}\n")
        call = guidance.special_token("<tool_call>") + guidance.select(calls) + guidance.special_token("</tool_call>")
        return call + guidance.sequence("\n" + call, max_length=7)


def _cropping_to_a_length() -> contextlib.AbstractContextManager[Any]:
    """guidance calls `crop` with the length to keep, which this transformers refuses."""
    crop = Cache.crop
    return mock.patch.object(Cache, "crop", lambda cache, length: crop(cache, length - cache.get_seq_length()))
