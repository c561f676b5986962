"""The vLLM plug-in: `vllm serve MODEL --logits-processors safedecode.vllm:SafeLogitsProcessor`."""

from typing import Any

import torch

from safedecode._hosts.vllm.admission import admit, tokenizer_of_caller
from safedecode._hosts.vllm.host import Host
from safedecode._hosts.vllm.server import Server, check_version

try:
    import vllm
except ModuleNotFoundError as error:
    if error.name != "vllm":
        raise
    raise ModuleNotFoundError("safedecode.vllm needs vLLM: install the vllm extra", name="vllm") from None

check_version(vllm.__version__)

# Other releases lack these modules, and the error should name the version.
from vllm.tokenizers import cached_tokenizer_from_config  # noqa: E402
from vllm.utils.gpu_sync_debug import gpu_sync_allowed  # noqa: E402
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor  # noqa: E402

__all__ = ["SafeLogitsProcessor"]


class SafeLogitsProcessor(LogitsProcessor):  # type: ignore[misc]
    """Content-only penalties and the loop guard for every request. vLLM makes the instance and calls it.

    `additional_config={"safedecode_policy": PATH}` sets a server-wide policy. A request gives its options in
    `vllm_xargs`, or `{"safedecode": false}` there for stock behaviour.
    """

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._host = Host(Server(vllm_config, cached_tokenizer_from_config(vllm_config.model_config)), req_states)

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        admit(sampling_params, tokenizer_of_caller())

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        return self._host.add_request(req_idx, sampling_params)

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        with gpu_sync_allowed():
            return self._host.apply(logits, ctx)
