"""Starting a guide: what the prompt has begun, and whether the budget can hold a valid reply."""

from __future__ import annotations

from typing import Literal

from safedecode._base.errors import SchemaError
from safedecode._reading import Reader
from safedecode._schema.follow.binding import Binding
from safedecode._schema.follow.fences import Fences
from safedecode._schema.follow.guide import Guide, GuideSettings
from safedecode._schema.follow.value import BoundValue
from safedecode._schema.schema import Schema
from safedecode._vocabulary import Vocabulary

_SHOWN_BYTES = 80


def start_guide(
    schema: Schema | None,
    vocabulary: Vocabulary,
    *,
    reader: Reader,
    prefill: bytes,
    budget: int | None,
    eos_ids: frozenset[int],
    scope: Literal["reply", "block"] = "reply",
    answer_tokens: int | None = None,
    max_reasoning_tokens: int | None = None,
    on_budget: Literal["close", "cut", "raise"] = "close",
    min_tokens: int = 0,
    masks: bool = True,
    source: str = "",
) -> Guide:
    """The guide for a reply that continues what `reader` has read. Raises SchemaError if none can be valid."""
    block, fences, closes = scope == "block", Fences(vocabulary), on_budget != "cut" and budget is not None
    if answer_tokens is not None and budget is None:
        raise SchemaError("answer_tokens needs max_new_tokens, to know when that many are left")
    binding, value, shortest, needed = None, None, 0, 0
    if schema is not None:
        if block and schema.bare:
            raise SchemaError('schema_scope="block" binds JSON; a regex or choice binds the whole reply')
        binding = Binding(schema.spaced() if vocabulary.prefixes_space else schema, vocabulary, eos_ids, masks, closes)
        prefill = prefill if reader.is_answering and not schema.bare else b""
        value, shortest = _begun_value(binding, prefill)
        if not reader.is_answering or (block and not prefill and not reader.awaits_json):
            value, needed = None, fences.overhead(reader, block=block)
        elif block:
            needed = len(fences.spell(reader.closer))
        needed += shortest
        if budget is not None and budget < needed and binding.uses_grammar:
            raise SchemaError(
                f"a budget of {budget} tokens is too small for this schema: max_new_tokens={needed} would do"
                " for its shortest valid ending"
            )
    settings = GuideSettings(
        vocabulary=vocabulary,
        binding=binding,
        fences=fences,
        eos_ids=eos_ids,
        block=block,
        masks=masks,
        closes=closes,
        min_tokens=min_tokens,
        answer_tokens=answer_tokens or 0,
        max_reasoning_tokens=max_reasoning_tokens,
        source=source,
        shortest=shortest,
        spare=int(bool(eos_ids) and budget is not None and budget > needed),
    )
    return Guide(settings, reader, budget, value)


def _begun_value(binding: Binding, prefill: bytes) -> tuple[BoundValue, int]:
    """The value that the prompt has begun, if any, and the tokens of its shortest ending."""
    value = BoundValue(binding)
    fits = value.prefill(prefill)
    if not binding.uses_grammar:
        return value, 0
    if not fits:
        shown = prefill[-_SHOWN_BYTES:].decode(errors="replace")
        raise SchemaError(f"the prompt ends in a document that cannot come to fit the schema and key_order: {shown!r}")
    ending = value.shortest_ending()
    if ending is None:
        shown = ((value.cursor and value.cursor.ending()) or b"")[:_SHOWN_BYTES].decode(errors="replace")
        raise SchemaError(f"this tokenizer cannot write a document that fits the schema, such as {shown!r}")
    return value, len(ending)
