"""The front end's part. A `ValueError` here is the client's HTTP 400, and the engine never sees the request."""

from typing import Any

from safedecode._hosts.vllm import options
from safedecode._hosts.vllm.schemas import closable_schema


def admit(params: Any) -> None:
    """Check a request, then take over its penalties. vLLM gives this no tokenizer, so what needs one has to wait."""
    if options.is_opted_out(params):
        options.give_back_penalties(params)
        return
    request = options.read_request(params, options.taken_penalties(params) | options.native_penalties(params))
    if options.closes(request):
        closable_schema(params.structured_outputs)
    options.take_over_penalties(params)
