"""The transformers host: `wrap`, `generate` and the logits processor."""

from importlib.util import find_spec

from safedecode._base import SafeDecodeError

for _package in ("torch", "transformers"):
    if find_spec(_package) is None:
        raise SafeDecodeError(
            f"{_package} is not installed, so only a GGUF can be run: name a .gguf file, "
            "or install safedecode in full, as in pip install . from a clone"
        )
