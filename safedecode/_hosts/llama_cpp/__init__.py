"""GGUF models on llama.cpp, through the low-level API of llama-cpp-python.

`tokenizer` reads a file's vocabulary and template. `context` gives logits for whole rows of tokens, and sees to the
cache. `decoding` takes one reply from token to token, and `model` runs the replies of all callers as one batch.
"""

from safedecode._base import SafeDecodeError

try:
    import llama_cpp  # noqa: F401
except (ImportError, OSError, RuntimeError) as error:
    cure = "install safedecode with its llama extra, as in pip install '.[llama]' from a clone"
    raise SafeDecodeError(f"a GGUF needs llama-cpp-python ({error}): {cure}") from None
