"""The value of an open call that a refused token bears on, in whatever notation the call is written."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from safedecode._reading import JsonPath
from safedecode._schema.ahead.look_ahead import OpenValue
from safedecode._schema.ahead.places import place_of
from safedecode._schema.ahead.said import Setting
from safedecode._schema.follow.open_values import open_value
from .grammar import CONTROL, Value
from .parser import Fragment, ParseState, Scanner, read

_ROLES = ("arguments", "string", "json")  # where a text may be either of the last two, a string takes more


def refused_in_call(scanner: Scanner, wanted: bytes) -> OpenValue | None:
    """Returns the value that the token `wanted` was refused in or just after. Its path leads into the arguments."""
    states = scanner.states
    size = 0
    while size < len(wanted):
        further = read(scanner.grammar, states, wanted[size : size + 1], scanner.offset + size)
        if not further:
            break
        states = further
        size += 1
    if wanted and size == len(wanted):
        return None
    accepted = wanted[:size]
    refused = wanted[size:]
    for state, part in _in_values(states):
        assert state.value
        found = open_value(
            part.binding, state.value.text, accepted, refused, outermost=_outermost(part), closer=_closer_of(state)
        )
        if found:
            return replace(found, path=_path_of(state.call.fragments, part) + found.path)
    return _grouped_number(scanner, states, accepted, refused)


def revisable_in_call(scanner: Scanner) -> int:
    """Returns how many bytes at the end of an open call a conversion could still take back."""
    sizes = [state.value.revisable for state in scanner.states if state.value]
    for state in scanner.states:
        if last := _number_before_comma(scanner, state, b""):
            sizes.append(scanner.offset - last.start)
    return max(sizes, default=0)


def _in_values(states: Sequence[ParseState]) -> Iterator[tuple[ParseState, Value]]:
    for role in _ROLES:
        for state in states:
            part = state.parts[0]
            if state.value and isinstance(part, Value) and part.role == role:
                yield state, part


def _outermost(part: Value) -> Setting:
    return "reply" if part.role == "arguments" else "argument"


def _closer_of(state: ParseState) -> bytes:
    """Returns the text that follows the state's value, as a model's tokens spell it."""
    following = next((part for part in state.parts[1:] if isinstance(part, bytes)), b"")
    return following.replace(CONTROL, b"")


def _path_of(fragments: Sequence[Fragment], part: Value) -> JsonPath:
    """Returns the path of the value that follows the fragments."""
    if part.role == "arguments":
        return ()
    place = place_of("".join(fragment.json for fragment in fragments).encode(), b"0")
    return place.path if place else ()


def _grouped_number(
    scanner: Scanner, states: Sequence[ParseState], accepted: bytes, refused: bytes
) -> OpenValue | None:
    """Returns the number of `n=1,200`, whose comma was taken for the one between arguments."""
    for state in states if refused[:1].isdigit() else ():
        last = _number_before_comma(scanner, state, accepted)
        if last is None or last.part is None or isinstance(last.text, bytes):
            continue
        found = open_value(last.part.binding, last.text.text + b",", accepted, refused, outermost="argument")
        if found:
            before = state.call.fragments[: state.call.fragments.index(last)]
            return replace(found, path=_path_of(before, last.part))
    return None


def _number_before_comma(scanner: Scanner, state: ParseState, more: bytes) -> Fragment | None:
    """Returns the last value of the call, if the call's text with `more` ends in a digit of it and a comma."""
    ending = (scanner.recent[-2:] + more)[-2:]
    if not (ending[:1].isdigit() and ending.endswith(b",")):
        return None
    comma = scanner.offset + len(more) - 1
    return next((each for each in reversed(state.call.fragments) if each.part and each.end == comma), None)
