"""One reply that mixes prose and JSON: the prose's repeats are penalised, and the JSON comes out untouched."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import safedecode

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")

prompt = (
    "Ana Kowalczyk and Rui Kowalczyk are carpenters in Oslo. "
    "Give them as a JSON array with name, job and city, then explain the fields."
)
result = safedecode.generate(
    model, tokenizer, prompt, max_new_tokens=120, repetition_penalty=1.3, frequency_penalty=0.5
)
for span in result.spans:
    print(f"--- {span.mode}\n{result.text[span.start : span.end].strip()}")
