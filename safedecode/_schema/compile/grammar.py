"""A settled schema, written in the subset of JSON Schema that llguidance enforces exactly."""

from __future__ import annotations

import functools
import json
from typing import Any

import llguidance

from safedecode._errors import SchemaError
from safedecode._schema.compile.automaton import excluding
from safedecode._schema.compile.numbers import grammar_can_hold, grammar_step
from safedecode._schema.compile.patterns import Pattern, Tree, to_rust
from safedecode._schema.compile.shapes import Array, Choice, Graph, Node, Number, Object, Scalar, Shape, Text

# Without `no_forcing`, fixed text could be written only in the tokens that llguidance itself would choose.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_JSON = "start: BLANK? document BLANK?\nBLANK: /[ \\t\\r\\n]+/\ndocument: %json "
_ESCAPES = {"json_allow_general_unicode_escapes": True}
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=20_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=5_000_000,
    step_max_items=1_000_000,
    verbose_errors=False,
)


def json_grammar(graph: Graph) -> str:
    names = {node: f"n{number}" for number, node in enumerate(graph.nodes)}
    writer = _Writer(names, graph.anything)
    schema = {
        "$ref": "#/$defs/n0",
        "$defs": {name: writer.node(node) for node, name in names.items()},
        "x-guidance": _ESCAPES if knows_unicode_escapes() else {},
    }
    return _OPTIONS + _JSON + json.dumps(schema)


@functools.cache
def knows_unicode_escapes() -> bool:
    """llguidance 1.7, which vLLM pins, refuses the option; there a model writes é rather than \\u00e9."""
    return not llguidance.LLMatcher.validate_grammar(_OPTIONS + _JSON + json.dumps({"x-guidance": _ESCAPES}))


def pattern_grammar(pattern: Pattern) -> str:
    return f"{_OPTIONS}start: /(?:{to_rust(pattern.tree)})/"


def can_tell_apart(patterns: list[Pattern]) -> bool:
    """llguidance takes `patternProperties` only if it can prove that no key matches two of them."""
    schema = {"type": "object", "patternProperties": {_anchored(pattern.tree): True for pattern in patterns}}
    grammar = _OPTIONS + _JSON + json.dumps(schema)
    distinct = len(schema["patternProperties"]) == len(patterns)
    return distinct and not llguidance.LLMatcher.validate_grammar(grammar, limits=_LIMITS)


def start_matcher(grammar: str, engine: Any) -> Any:
    matcher = llguidance.LLMatcher(engine, grammar, log_level=0, limits=_LIMITS)
    if matcher.is_error():
        reason = matcher.get_error().partition("\n")[0][:300]
        raise SchemaError(f"llguidance cannot compile the schema at '': {reason}")
    return matcher


class _Writer:
    def __init__(self, names: dict[Node, str], anything: Node) -> None:
        self._names, self._anything = names, anything

    def node(self, node: Node) -> Any:
        shapes = [self._shape(shape) for shape in node.shapes]
        return shapes[0] if len(shapes) == 1 else {"anyOf": shapes}

    def _refer(self, node: Node) -> Any:
        if node.shortest is None or node is self._anything:
            return node is self._anything
        return {"$ref": f"#/$defs/{self._names[node]}"}

    def _shape(self, shape: Shape) -> dict[str, Any]:
        if isinstance(shape, Choice):
            held = [value for value in shape.values if _is_held(value)]
            loose = [{"type": "number"}] * (len(held) < len(shape.values))
            return {"anyOf": [{"enum": held}] * bool(held) + loose} if loose else {"enum": held}
        if isinstance(shape, Number):
            return _number(shape)
        if isinstance(shape, Text):
            patterns = [{"pattern": _anchored(pattern.tree)} for pattern in shape.patterns]
            return _given(
                type="string", minLength=shape.least, maxLength=_reachable(shape.most), allOf=patterns or None
            )
        return self._array(shape) if isinstance(shape, Array) else self._object(shape)

    def _array(self, shape: Array) -> dict[str, Any]:
        prefix = [self._refer(node) for node in shape.prefix] or None
        items = self._refer(shape.rest)
        return _given(
            type="array", prefixItems=prefix, items=items, minItems=shape.least, maxItems=_reachable(shape.most)
        )

    def _object(self, shape: Object) -> dict[str, Any]:
        if shape.most == 0:
            return {"type": "object", "additionalProperties": False}
        return _given(
            type="object",
            properties={name: self._refer(node) for name, node in shape.listed},
            patternProperties={_unlisted(key, shape): self._refer(node) for key, node in shape.patterns} or None,
            additionalProperties=self._refer(shape.other),
            required=list(shape.required),
        )


def _reachable(most: int | None) -> int | None:
    """Generated schemas say "unlimited" with the largest integer, which is too large for llguidance."""
    return most if most is not None and most < 2**31 else None


def _is_held(value: Scalar) -> bool:
    return not isinstance(value, int | float) or grammar_can_hold(value)


def _number(shape: Number) -> dict[str, Any]:
    """What is left out here, the cursor enforces."""
    written = _given(type="integer" if shape.integer else "number", multipleOf=grammar_step(shape))
    for bound, side in ((shape.low, "Minimum"), (shape.high, "Maximum")):
        if bound and grammar_can_hold(bound[0]):
            written[f"exclusive{side}" if bound[1] else side.lower()] = float(bound[0])
    return written


def _anchored(tree: Tree) -> str:
    return f"^(?:{to_rust(tree)})$"


def _unlisted(pattern: Pattern, shape: Object) -> str:
    """llguidance would apply a pattern's schema to the listed keys too, which has been done where it is due."""
    listed = [name for name in shape.positions if Text(patterns=(pattern,)).admits(name)]
    return _anchored(excluding(pattern.tree, listed) if listed else pattern.tree)


def _given(**keywords: Any) -> dict[str, Any]:
    return {keyword: value for keyword, value in keywords.items() if value is not None}
