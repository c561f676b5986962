"""Settles a rewritten schema: finds each node's shortest value, and drops whatever can have none."""

import dataclasses
from collections.abc import Iterator

from safedecode._base import SchemaError
from safedecode._reading import JsonPath
from .grammar import can_tell_apart
from .keywords import member
from .patterns import Pattern, read_pattern
from .rewrite import Accepts, Rewriter
from .shapes import MAX_SHORTEST, ArrayShape, EnumShape, KeyOrder, Node, ObjectShape, SchemaGap, Shape, StringShape
from .shortest import shortest_of
from .work import spend
from .written import WrittenSchema

MAX_CHAIN = 300
MAX_KEYS = 2000
_PROOF_WORK = 200  # that two patterns share no key


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """`nodes` begins with the root, and holds only nodes that some value fits."""

    nodes: list[Node]
    gaps: list[SchemaGap]
    has_zero_fractions: bool  # 1.0 is an integer, except in draft 4

    @property
    def root(self) -> Node:
        return self.nodes[0]


def build_graph(schema: WrittenSchema, accepts: Accepts, *, closed: bool, order: KeyOrder) -> Graph:
    """Turns a schema into its graph of shapes. Raises SchemaError if no value fits it, or it is too complex.

    With `closed`, an object that lists its properties takes no others unless it says so.
    """
    rewriter = Rewriter(schema, accepts, closed=closed)
    root = rewriter.node_of(schema.root)
    nodes = [root]
    met = {root}
    for node in nodes:
        shapes = rewriter.open(node)
        node.shapes = tuple(_with_keys_settled(s, rewriter, order) if isinstance(s, ObjectShape) else s for s in shapes)
        nodes += _unmet(node, met)
    _find_shortest(nodes[::-1])
    if root.shortest is None:
        raise SchemaError(
            f"unsatisfiable schema at {_unsatisfiable_pointer(root, rewriter)!r}: no value fits it"
            f" (or none in under {MAX_SHORTEST:,} bytes)"
        )
    for node in nodes:
        node.shapes = tuple(shape for shape in node.shapes if shortest_of(shape) is not None)
    _check_chain(root)
    nodes = _reachable(root)
    gaps = {gap for node in nodes for shape in node.shapes for gap in _gaps(shape)}
    return Graph(nodes, sorted(gaps), schema.draft.TYPE_CHECKER.is_type(1.0, "integer"))


def graph_of(shapes: tuple[Shape, ...], has_zero_fractions: bool = True) -> Graph:
    """The graph of some shapes that are settled already."""
    root = Node()
    root.shapes = shapes
    _find_shortest([root])
    return Graph(_reachable(root), [], has_zero_fractions)


def shapes_at(root: Node, path: JsonPath) -> set[Shape]:
    """Every shape that a value may have at this place in a document."""
    shapes = set(root.shapes)
    for step in path:
        if isinstance(step, int):
            nodes = [shape.item(step) for shape in shapes if isinstance(shape, ArrayShape)]
        else:
            nodes = [node for shape in shapes if isinstance(shape, ObjectShape) and (node := shape.value_of(step))]
        shapes = {shape for node in nodes for shape in node.shapes}
    return shapes


def _reachable(root: Node) -> list[Node]:
    """The root, and the nodes below it that some value fits."""
    nodes = [root]
    met = {root}
    for node in nodes:
        nodes += (child for child in _unmet(node, met) if child.shortest is not None)
    return nodes


def _unmet(node: Node, met: set[Node]) -> Iterator[Node]:
    for child in (child for shape in node.shapes for child in shape.children):
        if child not in met:
            met.add(child)
            yield child


def _check_chain(root: Node) -> None:
    """Raises SchemaError if subschemas nest more than `MAX_CHAIN` deep.

    llguidance recurses as it first meets each subschema, and some thousand deep it overflows the stack.
    """
    met = {root}
    trail = [_unmet(root, met)]
    while trail:
        child = next(trail[-1], None)
        if child is None:
            trail.pop()
        elif len(trail) < MAX_CHAIN:
            trail.append(_unmet(child, met))
        else:
            raise SchemaError(f"the schema is too complex: it leads through more than {MAX_CHAIN} nested subschemas")


def _find_shortest(nodes: list[Node]) -> None:
    improved = True
    while improved:
        improved = False
        for node in nodes:
            for text in filter(None, map(shortest_of, node.shapes)):
                if node.shortest is None or len(text) < len(node.shortest):
                    node.shortest = text
                    improved = True
                if text[:1] in b"[{" and (node.container is None or len(text) < len(node.container)):
                    node.container = text
                    improved = True


def _gaps(shape: Shape) -> Iterator[SchemaGap]:
    yield from shape.gaps
    if isinstance(shape, ArrayShape) and shape.unique and (shape.most is None or shape.most > 1):
        items = (item for node in shape.children if node.shortest for item in node.shapes)
        if any(isinstance(item, ArrayShape | ObjectShape) for item in items):
            yield shape.unique


def _unsatisfiable_pointer(root: Node, rewriter: Rewriter) -> str:
    """Follows what is required, and cannot be had, as deep as it goes."""
    trail = [root]
    for node in trail:
        needed: list[Node] = []
        for shape in node.shapes:
            if isinstance(shape, ObjectShape):
                needed += (shape.listed[position][1] for position in shape.needed)
            elif isinstance(shape, ArrayShape):
                needed += shape.children[: shape.least]
        trail += [child for child in needed if child.shortest is None and child not in trail][:1]
    return next(filter(None, map(rewriter.pointer, reversed(trail))), "")


def _with_keys_settled(shape: ObjectShape, rewriter: Rewriter, order: KeyOrder) -> Shape:
    """Lists every required key, and turns `propertyNames` into listed keys or a pattern."""
    if len(shape.listed) > MAX_KEYS:
        raise SchemaError(f"the schema is too large: an object may list at most {MAX_KEYS:,} properties")
    rule = rewriter.open(rewriter.join(*shape.names))
    named = [name for part in rule if isinstance(part, EnumShape) for name in part.strings]
    texts = [part for part in rule if isinstance(part, StringShape)]
    names = dict.fromkeys([*shape.positions, *shape.required, *named])
    allowed = {name for name in names if any(part.has_value(name) for part in rule)}
    listed = tuple((key, member(shape, key, rewriter.join) if key in allowed else rewriter.nothing) for key in names)
    patterns = _separate(shape.patterns)
    other = shape.other
    unenforced = {"patternProperties"} if len(patterns) < len(shape.patterns) else set()
    if not texts:
        patterns = ()
        other = rewriter.nothing
    elif len(texts) == 1 and not patterns and (pattern := _as_pattern(texts[0])):
        patterns = ((pattern, other),)
        other = rewriter.nothing
    elif all(text.patterns or text.least or text.most is not None for text in texts):
        unenforced.add("propertyNames")
    gaps = [gap for gap in shape.origins if gap.keyword in unenforced] + [g for t in texts for g in t.gaps]
    return dataclasses.replace(shape, listed=listed, patterns=patterns, other=other, order=order).with_gaps(gaps)


def _separate(patterns: tuple[tuple[Pattern, Node], ...]) -> tuple[tuple[Pattern, Node], ...]:
    """The patterns that overlap no earlier one: the grammar can give a key only one kind of value."""
    kept: list[tuple[Pattern, Node]] = []
    for pattern, node in patterns:
        spend(len(kept) ** 2 * _PROOF_WORK)
        if not kept or can_tell_apart([*dict(kept), pattern]):
            kept.append((pattern, node))
    return tuple(kept)


def _as_pattern(text: StringShape) -> Pattern | None:
    if not text.least and text.most is None:
        return text.patterns[0] if len(text.patterns) == 1 else None
    most = "" if text.most is None else text.most
    return None if text.patterns else read_pattern(rf"^[\s\S]{{{text.least},{most}}}\Z")
