"""Right answers on GSM8K and HumanEval under a penalty, on a GGUF. See docs/quality.md."""
