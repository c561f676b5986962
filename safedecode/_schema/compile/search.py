"""`re.search` that cannot take exponential time: it backtracks as `re` does, but never tries one state twice."""

import functools
import importlib
import re
import warnings
from typing import Any

from .work import spend

# A regular pattern takes a few steps for each character. Back-references and look-arounds can take far more.
_STEPS = 1_000_000
_STEPS_PER_CHARACTER = 100
_INSTRUCTION_WORK = 30
_ONE_PLACE = ("LITERAL", "NOT_LITERAL", "ANY", "IN", "AT", "FAILURE")

parser: Any = importlib.import_module("re._parser")
_compiler: Any = importlib.import_module("re._compiler")

# An operation, with the indices of those that follow it.
_Instruction = tuple[Any, ...]
# The instruction, the place in the text, the count of each open repeat, and the bounds of the groups referred to.
_Position = tuple[int, int, tuple[int, ...], tuple[int, ...]]


def parse(source: str) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # `[[a]` and the like mean what they always did
        try:
            return parser.parse(source)
        except OverflowError as error:
            raise re.error(str(error)) from None


def search(pattern: str, text: str, *, whole: bool = False) -> bool:
    """Whether the pattern matches anywhere in the text, or all of it. Raises ValueError if that is too costly."""
    program = _program(pattern, whole)
    groups = (-1,) * 2 * program.groups if program.has_references else ()
    starts = [0] if whole else range(len(text), -1, -1)
    return _Search(program, text).run([(program.start, at, (), groups) for at in starts]) is not None


class _Program:
    def __init__(self, pattern: str, whole: bool) -> None:
        parsed = parse(pattern)
        self.source = pattern
        self.groups = parsed.state.groups
        self.code: list[_Instruction] = [("done",)]
        self.has_references = False
        end = [(parser.AT, parser.AT_END_STRING)] if whole else []
        self.start = self._series([*parsed, *end], parsed.state.flags, 0)

    def _add(self, *instruction: Any) -> int:
        self.code.append(instruction)
        return len(self.code) - 1

    def _series(self, items: Any, flags: int, then: int) -> int:
        for kind, value in reversed(list(items)):
            then = self._item(kind, value, flags, then)
        return then

    def _item(self, kind: Any, value: Any, flags: int, then: int) -> int:
        spend(_INSTRUCTION_WORK)
        if kind.name in _ONE_PLACE:  # `re` itself says what a class, a flag or an anchor means
            alone = parser.SubPattern(parser.State(), [(kind, value)])
            return self._add("test", _compiler.compile(alone, flags).match, then)
        if kind.name == "BRANCH":
            return self._add("either", [self._series(way, flags, then) for way in reversed(value[1])])
        if kind.name == "SUBPATTERN":
            group, on, off, items = value
            then = self._add("mark", 2 * group + 1, then) if group else then
            then = self._series(items, (flags | on) & ~off, then)
            return self._add("mark", 2 * group, then) if group else then
        if kind.name in ("MAX_REPEAT", "MIN_REPEAT"):
            least, most, items = value
            loop = self._add()
            body = self._series(items, flags, loop)
            self.code[loop] = ("loop", least, most, kind.name == "MAX_REPEAT", body, then)
            return self._add("enter", loop)
        if kind.name in ("POSSESSIVE_REPEAT", "ATOMIC_GROUP"):
            items = value if kind.name == "ATOMIC_GROUP" else [(parser.MAX_REPEAT, value)]
            return self._add("atomic", self._series(items, flags, 0), then)
        if kind.name in ("ASSERT", "ASSERT_NOT"):
            back, most = value[1].getwidth() if value[0] < 0 else (0, 0)
            if back != most:
                raise re.error("look-behind requires fixed-width pattern")
            return self._add("look", back, kind.name == "ASSERT", self._series(value[1], flags, 0), then)
        self.has_references = True
        if kind.name == "GROUPREF":
            return self._add("again", 2 * value, str.lower if flags & re.IGNORECASE else str, then)
        return self._add("if", 2 * value[0], *(self._series(way or (), flags, then) for way in value[1:]))


_program = functools.lru_cache(maxsize=256)(_Program)


class _Search:
    def __init__(self, program: _Program, text: str) -> None:
        self._program = program
        self._text = text
        self._left = _STEPS + _STEPS_PER_CHARACTER * len(text)

    def run(self, pending: list[_Position]) -> _Position | None:
        """The first state to finish. The last of `pending` is tried first."""
        tried: set[_Position] = set()
        while pending:
            state = pending.pop()
            if not state[0]:
                return state
            if state not in tried:
                tried.add(state)
                spend(2)
                self._left -= 1
                if self._left < 0:
                    raise ValueError(f"the pattern {self._program.source!r:.100} takes too long to check")
                pending += self._following(*state)
        return None

    def _following(self, index: int, at: int, counts: tuple[int, ...], groups: tuple[int, ...]) -> list[_Position]:
        """The states that one instruction leads to, with the one to try first at the end."""
        match self._program.code[index]:
            case "test", test, then:
                found = test(self._text, at)
                return [(then, found.end(), counts, groups)] if found else []
            case "loop", least, most, is_greedy, body, then:
                count = min(counts[-1] + 1, least) if most == parser.MAXREPEAT else counts[-1] + 1
                again = [(body, at, (*counts[:-1], count), groups)] if counts[-1] < most else []
                leave = [(then, at, counts[:-1], groups)] if counts[-1] >= least else []
                return leave + again if is_greedy else again + leave
            case "enter", loop:
                return [(loop, at, (*counts, 0), groups)]
            case "either", ways:
                return [(way, at, counts, groups) for way in ways]
            case "mark", slot, then:
                return [(then, at, counts, groups and (*groups[:slot], at, *groups[slot + 1 :]))]
            case "atomic", body, then:
                end = self.run([(body, at, (), groups)])
                return [(then, end[1], counts, end[3])] if end else []
            case "look", back, is_wanted, body, then:
                end = self.run([(body, at - back, (), groups)]) if back <= at else None
                if bool(end) != is_wanted:
                    return []
                return [(then, at, counts, end[3] if end else groups)]
            case "again", slot, fold, then:
                earlier = self._text[groups[slot] : groups[slot + 1]]
                fits = groups[slot + 1] >= 0 and fold(self._text[at : at + len(earlier)]) == fold(earlier)
                return [(then, at + len(earlier), counts, groups)] if fits else []
            case "if", slot, yes, no:
                return [(yes if groups[slot + 1] >= 0 else no, at, counts, groups)]
        raise AssertionError("every instruction has a case")
