"""See what a policy file does to a reply: in the terminal, as data, and as a page."""

from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import safedecode

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"), AutoTokenizer.from_pretrained(NAME)
policy = safedecode.Policy.load(Path(__file__).with_name("policy.toml"))

explanation = safedecode.explain(model, tokenizer, "Why do cats make good pets?", policy=policy, max_new_tokens=60)
explanation.show()

for token in explanation.tokens:
    if token.displaced:
        print(f"{token.text!r} came in place of {token.displaced.piece!r}, which lost {token.displaced.paid:.2f}")

explanation.save_html("explanation.html")
