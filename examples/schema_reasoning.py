"""Let the model explain in prose, then bind its JSON block to a class."""

from typing import Literal

from pydantic import BaseModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import safedecode

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Verdict(BaseModel):
    answer: Literal["yes", "no"]
    reason: str


model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"), AutoTokenizer.from_pretrained(NAME)
prompt = "Is a whale a mammal? Explain, then answer in JSON."
result = safedecode.generate(
    model, tokenizer, prompt, schema=Verdict, schema_scope="block", max_new_tokens=96, answer_tokens=56
)
print(result.text)
print(repr(result.data), "not the model's own:", result.forced)
