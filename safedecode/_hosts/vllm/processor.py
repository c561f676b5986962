"""The logits processor, as vLLM wants it."""

from typing import Any

import torch
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.utils.gpu_sync_debug import gpu_sync_allowed
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcessor

from .admission import admit
from .host import VllmHost
from .server import Server


class SafeLogitsProcessor(LogitsProcessor):  # type: ignore[misc]
    """Content-only penalties and the loop guard for every request. vLLM makes the instance and calls it.

    `additional_config={"safedecode_policy": PATH}` sets a server-wide policy. A request gives its options in
    `vllm_xargs`, or `{"safedecode": false}` there for stock behaviour.
    """

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self.host = VllmHost(Server(vllm_config, cached_tokenizer_from_config(vllm_config.model_config)), req_states)

    @classmethod
    def validate_params(cls, sampling_params: Any) -> None:
        admit(sampling_params)

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        return self.host.add_request(req_idx, sampling_params)

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        with gpu_sync_allowed():
            return self.host.apply(logits, ctx)
