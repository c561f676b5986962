"""Exemption lists: let some words repeat freely, penalise others less, and penalise a filler word."""

import re

from transformers import AutoModelForCausalLM, AutoTokenizer

import safedecode

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = safedecode.wrap(AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"), tokenizer, frequency_penalty=3.0)

messages = [{"role": "user", "content": "Explain in three sentences how a cell gets energy."}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")

lists = {
    # Each entry maps to the share of the penalty that is waived; a plain list waives it all.
    "exempt": {"cell": 1.0, "cellular respiration": 1.0, re.compile("^energ"): 0.5},
    # A function word is protected unless it is listed here.
    "penalize": ["very", "also"],
}
for title, options in {"no lists": {}, "with lists": lists}.items():
    ids = model.generate(**inputs, max_new_tokens=60, **options)
    print(f"--- {title}\n{tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)}")
