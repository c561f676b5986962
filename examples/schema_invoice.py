"""Extract an invoice, once with room to spare and once with too little."""

from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import safedecode

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
INVOICE = Path(__file__).parent.parent / "schemas" / "invoice.json"
PROMPT = "Invoice INV-2041 of 2024-03-05 from Acme to Bolt Ltd, in EUR: 2 hammers at 12.5. Give it as JSON."

model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"), AutoTokenizer.from_pretrained(NAME)
for budget in (200, 84):
    result = safedecode.generate(model, tokenizer, PROMPT, schema=INVOICE, max_new_tokens=budget)
    print(f"{budget} tokens: {result.finish_reason}, valid={result.valid}, not the model's own: {result.forced}")
    print(result.data)
