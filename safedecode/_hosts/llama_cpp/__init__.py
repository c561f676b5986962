"""GGUF models on llama.cpp, through the low-level API of llama-cpp-python.

`tokenizer` reads a file's vocabulary and template, and `metadata` its settings. `memory` sizes and places it. `context`
and `sampler` are the decoding loop's engine, and `model` is the host.
"""

from safedecode._base import SafeDecodeError

try:
    import llama_cpp  # noqa: F401
except (ImportError, OSError, RuntimeError) as error:
    cure = "install safedecode with its llama extra, as in pip install '.[llama]' from a clone"
    raise SafeDecodeError(f"a GGUF needs llama-cpp-python ({error}): {cure}") from None
