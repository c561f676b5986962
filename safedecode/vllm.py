"""The vLLM plug-in: `vllm serve MODEL --logits-processors safedecode.vllm:SafeLogitsProcessor`.

With `--worker-cls safedecode.vllm.SafeWorker` as well, its Python runs during the forward pass.
"""

from typing import Any

from safedecode._hosts.vllm.server import check_version

try:
    import vllm
except ModuleNotFoundError as error:
    if error.name != "vllm":
        raise
    raise ModuleNotFoundError("safedecode.vllm needs vLLM: install the vllm extra", name="vllm") from None

check_version(vllm.__version__)

# Other releases lack modules that this imports, and the error should name the version.
from safedecode._hosts.vllm.processor import SafeLogitsProcessor  # noqa: E402

__all__ = ["SafeLogitsProcessor"]


def __getattr__(name: str) -> Any:
    """vLLM's workers import much that its front end has no use for, so `SafeWorker` is loaded only when named."""
    if name != "SafeWorker":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from safedecode._hosts.vllm.worker import SafeWorker

    return SafeWorker
