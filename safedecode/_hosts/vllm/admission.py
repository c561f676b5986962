"""The front end's part. A `ValueError` here is the client's HTTP 400, and the engine never sees the request."""

from typing import Any

from safedecode._base.errors import SchemaError
from safedecode._core import limits
from safedecode._hosts.vllm import options
from safedecode._hosts.vllm.schemas import closable_schema
from safedecode._schema import TooMuchWorkError, WorkLimit


def admit(params: Any) -> None:
    """Check a request, then take over its penalties. vLLM gives this no tokenizer, so what needs one has to wait."""
    if options.is_opted_out(params):
        options.give_back_penalties(params)
        return
    request = options.read_request(params, options.taken_penalties(params) | options.native_penalties(params))
    if options.closes(request):
        try:
            with WorkLimit(limits.PREPARATION_WORK):
                closable_schema(params.structured_outputs)
        except TooMuchWorkError as error:
            raise SchemaError(f'on_budget="close": {error}') from None
    options.take_over_penalties(params)
