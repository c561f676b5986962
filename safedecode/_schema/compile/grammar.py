"""A settled schema as a Lark grammar for llguidance, whose own JSON compiler knows only one order of keys.

Punctuation takes in the whitespace around it, so that the parser has fewer lexemes to step over. An object's rules
carry a parameter that says which keys it has so far; see `_KeyRules`.
"""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

import llguidance

from safedecode._base import SchemaError
from .patterns import Pattern, Ranges, complement, rust_class, to_rust
from .shapes import KEY_BITS, ArrayShape, EnumShape, Node, NumberShape, ObjectShape, Shape, StringShape, escape, spell
from .shortest import grammar_can_hold, grammar_step

# Without `no_forcing`, fixed text could be written only in the tokens that llguidance itself would choose.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_PRELUDE = r"""
start: BLANK? n0 BLANK?
BLANK: /[ \t\r\n]+/
COMMA: BLANK? "," BLANK?
COLON: BLANK? ":" BLANK?
BEGIN_ARRAY: "[" BLANK?
END_ARRAY: BLANK? "]"
BEGIN_OBJECT: "{" BLANK?
END_OBJECT: BLANK? "}"
"""
_ALWAYS = "ge(_, 0)"
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=20_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=5_000_000,
    step_max_items=1_000_000,
    verbose_errors=False,
)

# What may follow a whole number, as in 1.0. It is bounded so that no model runs on in zeros.
ZERO_FRACTION = r"\.0{1,6}"

_ESCAPED: Ranges = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C), (0x7F, 0x7F))
_HEX = "[0-9a-fA-F]"
_CODE_POINT = (
    rf"[0-9a-cA-CefEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}"
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"  # a surrogate comes in a pair
)
_CHARACTER = rf'(?:[^"\\\x00-\x1F\x7F]|\\(?:["\\bfnrt]|u(?:{_CODE_POINT})))'
# Generated schemas say "unlimited" with the largest integer, which is too large for llguidance.
_UNLIMITED = 2**31 - 1


def json_grammar(nodes: list[Node], has_zero_fractions: bool) -> str:
    return _OPTIONS + _PRELUDE + "\n".join(_LarkWriter(nodes, has_zero_fractions).lines)


def text_grammar(root: Node) -> str:
    """The grammar for the root's strings as they are, with no quotes or escapes."""
    return f"{_OPTIONS}start: TEXT\nTEXT: {' | '.join(map(_bare_lexeme, root.shapes))}"


def can_tell_apart(patterns: list[Pattern]) -> bool:
    """Whether no key matches two of the patterns. llguidance proves that before it takes `patternProperties`."""
    keys = {f"^(?:{to_rust(pattern.tree)})$": True for pattern in patterns}
    grammar = f"start: %json {json.dumps({'type': 'object', 'patternProperties': keys})}"
    return len(keys) == len(patterns) and not llguidance.LLMatcher.validate_grammar(grammar, limits=_LIMITS)


def start_matcher(grammar: str, engine: Any) -> Any:
    matcher = llguidance.LLMatcher(engine, grammar, log_level=0, limits=_LIMITS)
    if matcher.is_error():
        reason = matcher.get_error().partition("\n")[0][:300]
        raise SchemaError(f"llguidance cannot compile the schema at '': {reason}")
    return matcher


class _KeyRules:
    """For each listed key, when it may come and what it does to the parameter, which depends on the order.

    - "schema": it is the position after the last key.
    - "required": its low bits count the required keys, and each optional key has a bit above those.
    - "any": each key has a bit, the required ones first.
    """

    def __init__(self, shape: ObjectShape) -> None:
        self.keys: dict[int, tuple[str, str]] = {}
        needed = shape.needed
        usable = shape.usable
        optional = sorted(set(usable).difference(needed))
        if shape.order == "schema":
            since = 0
            for position in usable:
                self.keys[position] = (f"and(ge(_, {since}), le(_, {position}))", str(position + 1))
                since = position + 1 if shape.needed_bits >> position & 1 else since
            self.may_end = self.may_add = f"ge(_, {since})"
            self.any_left = f"le(_, {max(usable, default=0)})"
        elif shape.order == "required":
            width = max(len(needed).bit_length(), 1)
            self.keys = {position: (f"eq([0:{width}], {n})", f"incr([0:{width}])") for n, position in enumerate(needed)}
            self.may_end = self.may_add = f"eq([0:{width}], {len(needed)})"
            self.any_left = f"not(and({self.may_end}, {self._give_bits(optional, width)}))"
        else:
            self.any_left = f"not({self._give_bits(needed + optional, 0)})"
            self.may_end = _all_set(0, min(len(needed), KEY_BITS))
            self.may_add = _ALWAYS

    def _give_bits(self, positions: list[int], first: int) -> str:
        """Returns the condition that all these keys have been written."""
        for bit, position in enumerate(positions, first):
            self.keys[position] = (f"bit_clear({bit})", f"set_bit({bit})") if bit < KEY_BITS else (_ALWAYS, "_")
        end = first + len(positions)
        return f"not({_ALWAYS})" if end > KEY_BITS else _all_set(first, end)


def _all_set(first: int, end: int) -> str:
    return f"is_ones([{first}:{end}])" if end > first else _ALWAYS


class _LarkWriter:
    def __init__(self, nodes: list[Node], has_zero_fractions: bool) -> None:
        self.lines: list[str] = []
        self._fraction = f"(?:{ZERO_FRACTION})?" if has_zero_fractions else ""
        self._nodes = {node: f"n{number}" for number, node in enumerate(nodes)}
        self._names: dict[str, str] = {}
        self._shapes: dict[Shape, str] = {}
        for node, name in self._nodes.items():
            for shape in node.shapes:
                self._shapes[shape] = self._shapes.get(shape) or self._shape(shape)
            self.lines.append(f"{name}: {' | '.join(self._shapes[shape] for shape in node.shapes)}")

    def _named(self, kind: str, body: str) -> str:
        """Defines `body` once, and returns its name. To Lark a `kind` in capitals is a lexeme, and any other a rule."""
        if body not in self._names:
            self._names[body] = f"{kind}{len(self._names)}"
            self.lines.append(f"{self._names[body]}: {body}")
        return self._names[body]

    def _shape(self, shape: Shape) -> str:
        if isinstance(shape, EnumShape):
            whole = "|".join(word.decode() for word in shape.words if word.lstrip(b"-").isdigit())
            ways = [_literals(map(spell, shape.values))]
            if whole:
                ways.append(f"/(?:{whole}){self._fraction}/")
            return self._named("ENUM", " | ".join(ways))
        if isinstance(shape, NumberShape):
            return self._number(shape)
        if isinstance(shape, StringShape):
            return self._named("STRING", _string_lexeme(shape))
        return self._array(shape) if isinstance(shape, ArrayShape) else self._object(shape)

    def _number(self, shape: NumberShape) -> str:
        """What is left out here, the cursor enforces."""
        step = grammar_step(shape)
        if shape.integer and not step:
            return self._named("INTEGER", f"/{_integer_regex(shape)}{self._fraction}/")
        schema: dict[str, Any] = {"type": "integer" if shape.integer else "number"}
        schema |= {"multipleOf": step} if step else {}
        for bound, side in ((shape.low, "Minimum"), (shape.high, "Maximum")):
            if bound and grammar_can_hold(bound[0]):
                schema[f"exclusive{side}" if bound[1] else side.lower()] = float(bound[0])
        number = self._named("number", "%json " + json.dumps({**schema, "x-guidance": {"whitespace_flexible": False}}))
        return f"{number} /{ZERO_FRACTION}/?" if step and self._fraction else number

    def _array(self, shape: ArrayShape) -> str:
        """The expression for an array, built from the last item backwards. `items` may stand from one index on."""
        nodes = shape.children[: shape.most]
        count = next((index for index, node in enumerate(nodes) if not node.shortest), len(nodes))
        items = ""
        for index in reversed(range(count)):
            item = self._nodes[nodes[index]]
            least_more = max(shape.least - index - 1, 0)
            if index < len(shape.prefix):
                optional = "" if least_more else "?"
                more = f" (COMMA {items}){optional}" if items else ""
            else:
                most_more = None if shape.most is None else shape.most - index - 1
                more = "" if most_more == 0 else f" (COMMA {item}){_repeats(least_more, most_more)}"
            items = self._named("items", item + more)
        if items and not shape.least:
            items += "?"
        return f"BEGIN_ARRAY {items} END_ARRAY"

    def _object(self, shape: ObjectShape) -> str:
        """Adds the rules for an object, and returns the expression that begins it.

        `_listed` and `_member` begin at a key, and `_next` after a value. All run to the closing brace.
        """
        name = f"object{len(self._shapes)}"
        rules = _KeyRules(shape)
        listed = []
        after = [f"END_OBJECT %if {rules.may_end}"]
        for position, (condition, update) in rules.keys.items():
            key, node = shape.listed[position]
            listed.append(f"{self._member(_literals([spell(key)]), node)} {name}_next::{update} %if {condition}")
        members = [f"{name}_listed::_"] if listed else []
        if unlisted := self._unlisted(shape):
            # A run of unlisted keys is a loop, as it may be long, and the parser slows with the depth of a recursion.
            run = self._named("run", f"{unlisted} (COMMA {unlisted})*")
            members.append(f"{run} END_OBJECT %if {rules.may_end}")
            if listed and shape.order != "schema":
                members.append(f"{run} COMMA {name}_listed::_ %if and({rules.may_add}, {rules.any_left})")
        if not members or shape.most == 0:
            return "BEGIN_OBJECT END_OBJECT"
        after.append(f"COMMA {name}_member::_ %if {_ALWAYS if unlisted else rules.any_left}")
        for rule, ways in (("listed", listed), ("member", members), ("next", after)):
            if ways:
                self.lines.append(f"{name}_{rule}::_: " + "\n | ".join(ways))
        with_members = f"BEGIN_OBJECT {name}_member::0"
        if shape.required:
            return with_members
        return f"{with_members} | BEGIN_OBJECT END_OBJECT"

    def _unlisted(self, shape: ObjectShape) -> str:
        listed = f" & ~({_literals(map(spell, shape.positions))})" if shape.listed else ""
        members = [self._member(_string_lexeme(keys) + listed, node) for keys, node in shape.unlisted if node.shortest]
        return self._named("unlisted", " | ".join(members)) if members else ""

    def _member(self, key: str, node: Node) -> str:
        return f"{self._named('KEY', key)} COLON {self._nodes[node]}"


def _literals(texts: Iterable[bytes]) -> str:
    return " | ".join(json.dumps(text.decode(), ensure_ascii=False) for text in texts)


def _repeats(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None or most >= _UNLIMITED else most}}}"


def _string_lexeme(shape: StringShape) -> str:
    """The lexeme for a string of this shape.

    Under a pattern each character has one spelling, or an escape could smuggle a string past it.
    """
    parts = [*map(_matching, shape.patterns)]
    if shape.least or shape.most is not None or not parts:
        character = _spellings(complement(())) if shape.barred else _CHARACTER
        parts.append(f'/"{character}{_repeats(shape.least, shape.most)}"/')
    barred = f" & ~({' | '.join(map(_matching, shape.barred))})" if shape.barred else ""
    return " & ".join(parts) + barred


def _bare_lexeme(shape: Shape) -> str:
    if not isinstance(shape, StringShape):
        texts = shape.strings if isinstance(shape, EnumShape) else ()
        return _literals(text.encode(errors="replace") for text in texts)
    parts = [f"/(?:{to_rust(pattern.tree)})/" for pattern in shape.patterns]
    if shape.least or shape.most is not None or not parts:
        parts.append(f"/(?s:.){_repeats(shape.least, shape.most)}/")
    return " & ".join(parts)


def _integer_regex(shape: NumberShape) -> str:
    """The whole numbers within the bounds."""
    low = shape.low
    high = shape.high
    if not (low or high):
        return "-?(?:0|[1-9][0-9]*)"
    least = low and (math.floor(low[0]) + 1 if low[1] else math.ceil(low[0]))
    most = high and (math.ceil(high[0]) - 1 if high[1] else math.floor(high[0]))
    below = _naturals(1 if most is None else max(-most, 1), None if least is None else -least)
    ways = [*_naturals(max(least or 0, 0), most), *("-" + way for way in below)]
    return f"(?:{'|'.join(ways)})"


def _naturals(least: int, most: int | None) -> Iterator[str]:
    """Cuts the range into blocks such as 1200 to 1299, each some digits and then any."""
    digits = len(str(least))
    if most is None:
        yield f"[1-9][0-9]{{{digits},}}"
        most = 10**digits - 1
    while least <= most:
        free = 0
        while least and not least % 10 ** (free + 1) and least + 10 ** (free + 1) - 1 <= most:
            free += 1
        head, first = divmod(least // 10**free, 10)
        count = min(10 - first, (most - least + 1) // 10**free)
        yield f"{head or ''}[{first}-{first + count - 1}][0-9]{{{free}}}"
        least += count * 10**free


def _matching(pattern: Pattern) -> str:
    return f'/"(?:{to_rust(pattern.tree, _spellings)})"/'


def _spellings(ranges: Ranges) -> str:
    others = complement(ranges)
    escaped = complement([*others, *complement(_ESCAPED)])
    escapes = (escape(chr(code)).decode() for low, high in escaped for code in range(low, high + 1))
    ways = [rust_class(complement([*others, *_ESCAPED])), *(text.replace("\\", r"\\") for text in escapes)]
    return f"(?:{'|'.join(ways)})"
