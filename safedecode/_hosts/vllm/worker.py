"""vLLM's own worker, which also shows the plug-in each batch before the pass, and its scores before the grammar."""

from typing import TYPE_CHECKING, Any

from vllm.platforms import current_platform

from safedecode._base import SafeDecodeError
from .processor import SafeLogitsProcessor
from .server import logger

if TYPE_CHECKING or current_platform.is_cuda_alike():
    from vllm.v1.worker.gpu_worker import Worker
elif current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    raise SafeDecodeError("safedecode's worker is for CUDA and ROCm: start vLLM without --worker-cls")


class SafeWorker(Worker):  # type: ignore[misc]
    """`--worker-cls safedecode.vllm.SafeWorker` lets the plug-in's Python run during the forward pass."""

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        runner = self.model_runner
        if runner.sampler is None:  # an earlier stage of a pipeline
            return
        processors = runner.sampler.logits_processors
        hosts = [processor.host for processor in processors if isinstance(processor, SafeLogitsProcessor)]
        if not hosts:
            raise SafeDecodeError("SafeWorker also needs --logits-processors safedecode.vllm:SafeLogitsProcessor")
        if runner.batch_sharder is not None or runner.pcp_manager is not None:
            logger.warning("safedecode: ranks divide each batch here, so the plug-in waits for the forward pass")
            return
        # Each platform makes its own kind of runner, so the one that it has made is extended.
        prepare_inputs = runner.prepare_inputs
        mask = runner.structured_outputs_worker.apply_grammar_bitmask

        def prepare_and_read_ahead(*arguments: Any, **keywords: Any) -> Any:
            batch = prepare_inputs(*arguments, **keywords)
            for host in hosts:
                host.read_ahead(batch)
            return batch

        def read_and_mask(logits: Any, *arguments: Any, **keywords: Any) -> Any:
            for host in hosts:
                host.read_unmasked(logits)
            return mask(logits, *arguments, **keywords)

        runner.prepare_inputs = prepare_and_read_ahead
        runner.structured_outputs_worker.apply_grammar_bitmask = read_and_mask
        logger.info("safedecode: the plug-in runs during the forward pass")
