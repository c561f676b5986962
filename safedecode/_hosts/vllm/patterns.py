"""Which of a client's regular expressions are safe to run: those that never have two ways to go on.

`re` matches such a pattern in linear time, and its automaton has no more states than it has positions.
`^[a-z]+(-[a-z]+)*$` is one. `^(a+)+$` and `^.+@.+$` are not, nor is any pattern that is free to start anywhere.
"""

import itertools
import re

from safedecode._schema.compile.patterns import Chars, Either, Ranges, Series, Tree, read_pattern, to_python

_END: Ranges = ((-1, -1),)
_FLAGS_OR_LOOKAROUND = re.compile(r"\(\?(?!:|P?<\w)")


class _AmbiguousError(Exception):
    pass


def is_unambiguous(source: str, *, whole: bool) -> bool:
    """`whole`: the pattern has to match all of a text, anchored or not."""
    if _FLAGS_OR_LOOKAROUND.search(source):
        return False
    try:
        python = to_python(source)
        # The grammar reads \w and the like narrowly, and `re` widely.
        for pattern in (read_pattern(python, whole=whole), read_pattern(python, whole=True, unicode=True)):
            if not pattern.exact:
                return False
            _first(pattern.tree, _END)
    except (_AmbiguousError, re.error, RecursionError):
        return False
    return True


def _first(tree: Tree, after: Ranges) -> Ranges:
    """The characters that may come first, if those of `after` may follow the tree."""
    if isinstance(tree, Chars):
        return tree.ranges
    if isinstance(tree, Series):
        for item in reversed(tree.items):
            after = _first(item, after)
        return after
    if isinstance(tree, Either):
        return _choice(*(_first(item, after) for item in tree.items))
    again = _first(tree.item, _END)
    if _END[0] in again:  # what may be empty can be repeated in any number of ways
        raise _AmbiguousError
    either = (*again, *after) if tree.least == tree.most else _choice(again, after)
    _first(tree.item, after if tree.most == 1 else either)
    return again if tree.least else either


def _choice(*ways: Ranges) -> Ranges:
    ranges = sorted(itertools.chain.from_iterable(set(way) for way in ways))
    if any(low <= high for (_, high), (low, _) in itertools.pairwise(ranges)):
        raise _AmbiguousError
    return tuple(ranges)
