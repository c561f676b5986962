"""How much repetition passes: by the options, by the kind of text, and by what the prompt shows."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from safedecode._chat import Prompt
from safedecode._languages import in_all_languages
from safedecode._policy import Policy, settle
from safedecode._reading import MODES, Mode
from safedecode._vocabulary import Vocabulary
from .repetition import PHRASE, has_new_numbers, has_words, normalise, phrases


class LoopRules(NamedTuple):
    guards: bool = True
    patience: float = 1  # scales every limit
    closes_loops: bool = False
    exempt_texts: Sequence[bytes] = ()  # what may repeat without end, in lower case and longest first

    def exempts(self, text: bytes, size: int) -> bool:
        """Whether exempt entries make up the last `size` bytes of a text, but for spaces and signs."""
        margin = max(map(len, self.exempt_texts), default=0)  # an entry may be cut at either end
        rest = whole = text[-size - 2 * margin :].decode(errors="ignore").lower().encode()
        for entry in self.exempt_texts:
            rest = rest.replace(entry, b" " * len(entry))
        return rest != whole and not normalise(rest[-size - margin : -margin].decode(errors="ignore"))


class GuardRules:
    def __init__(self, policy: Policy, vocabulary: Vocabulary, exempt_texts: Mapping[Mode, list[bytes]]) -> None:
        self.vocabulary = vocabulary
        self.modes: dict[Mode, LoopRules] = {}
        for mode in MODES:
            options = settle(policy, mode)
            closes = options["loop_exit"] == "close"
            self.modes[mode] = LoopRules(options["loop_guard"], options["loop_patience"], closes, exempt_texts[mode])
        self.guards = any(rules.guards for rules in self.modes.values())


class Limits(NamedTuple):
    """For verbatim repeats. A cycle passes for `copies` copies, or for `length` bytes if that is more."""

    copies: int
    length: int
    score: float
    strict: float  # the factor on them at the budget, and in a reply that has looped


TEXT = Limits(2, 240, 150, 0.45)  # the least of each
DATA = Limits(10, 480, 1000, 0.5)  # rows share their keys and labels
DRAWING = Limits(24, 240, 1000, 0.5)  # signs alone; no line is wider than this
FILLER = Limits(2, 640, 1000, 0.5)  # one sign over and over, or base64

# Near-duplicate text is a loop or is step-by-step working, and only time tells which: working ends.
NEAR_DUPLICATE = 5000
STRICT_NEAR_DUPLICATE = 330
_STRICT_WORKING = 900
_STRICT_LIST = 2000
MARGIN = 1.5  # both the copies and the prompt's account of them are rough counts
LONG_SAMPLE = 1500  # characters in which numbers are compared, or columns counted
_LABEL = 40  # bytes: a line or an item as short as this is an answer, and no sentence
_SHORT_ITEM = 10  # characters: a list of items as short as this is data, however long it is
FIELD = 160  # characters for each key, item or row, beyond which it holds running text
_SPARSE = 8  # characters for each letter, beyond which a text is numbers or layout

_is_encoded = re.compile(r"[A-Za-z0-9+/]*[A-Z0-9][A-Za-z0-9+/]*").fullmatch
_is_tag = re.compile(r"(?=.*[A-Z])[\0-`{-~]+", re.DOTALL).fullmatch
_is_table = re.compile(r"\|.*\|.*\||\S\t|</\w+>").search
_is_csv_or_yaml = re.compile(r"[^,;]*(?:[,;](?! )[^,;]*)+|[ -]*\w+:.{0,40}").fullmatch
_is_step = re.compile(r"(?=.*\d).{1,64}").fullmatch
_are_interjections = re.compile(r"(?:[A-Za-z]{0,2}\.\s*)+[A-Za-z]{0,2}").fullmatch
_has_row_or_fence = re.compile(r"^[ \t]*(?:\||```|~~~)", re.MULTILINE).search
_has_sentence_end = re.compile(r"""(?<!\d)[.!?।؟]["”'’)*]*\s|[。！？]""").search
_ITEM_END = re.compile(r"[\n,;|，、；｜]+")
_FIELD_END = re.compile(r"""(?<!\\)["']\s*(?::|,\s*["'])""")


class Unit(NamedTuple):
    """What is being repeated: a copy of a cycle, or else the last few copies."""

    text: str
    size: float  # of one copy, in bytes
    is_verbatim: bool
    is_cycle: bool = False

    def limits(self) -> Limits:
        text = self.text
        normalised = normalise(self.text)
        if text.isspace() and "\n" in text:  # blank lines are no layout
            return TEXT
        if len(text) == 1 or _is_encoded(text):
            return FILLER
        items = len(_ITEM_END.findall(text))
        is_label = (self.size <= _LABEL and (items or _is_tag(text))) or items * _SHORT_ITEM > len(text)
        is_sparse = len(normalised.replace(b"0", b"")) * _SPARSE < len(text)
        is_data = is_label or is_sparse or _are_records(text) or (not self.is_cycle and _most_lines(_is_step, text))
        if not normalised:
            return DRAWING
        return DATA if is_data else TEXT

    def columns_above(self, above: str) -> int:
        """A row or an array may be as long as the one before it, which has as many of the unit's signs."""
        signs = set() if "\n" in self.text else set(re.findall(r"[^\w\s]", self.text))
        rows = "".join(above.split("\n")[-2:])
        return max((rows.count(sign) // self.text.count(sign) for sign in signs), default=0)


def near_duplicate_limit(stretch: str, *, is_strict: bool, is_counted: bool) -> float:
    """Records whose values keep changing are no duplicates, however many there are and wherever they are cut."""
    sample = stretch[-LONG_SAMPLE:]
    is_working = has_new_numbers(sample)
    are_records = _are_records(sample)
    words = normalise(sample, " ")
    if are_records and (is_working or words.count(words[-FIELD:]) == 1):
        return math.inf
    if is_strict and is_working:
        return _STRICT_WORKING
    if is_strict:
        return _STRICT_LIST if are_records or is_counted else STRICT_NEAR_DUPLICATE
    return NEAR_DUPLICATE * (2 if is_working or is_counted else 1)


def is_data(repeated: str) -> bool:
    """Whether a loop's text is data or code, where the number of copies may matter, rather than prose.

    Rows, records and blocks of code are, whatever they hold. So are lists of labels, but not lists of sentences.
    """
    text = repeated.strip()
    if len(set(text)) <= 1:  # blank lines, or one sign over and over
        return text.isdigit()
    if _are_interjections(text):  # "No. No.", which `normalise` takes for the labels of items
        return False
    if _are_records(text) or _has_row_or_fence(text):
        return True
    if _has_sentence_end(text + " "):
        return False
    has_short_lines = text.count("\n") * _LABEL > len(text)
    has_short_items = len(_ITEM_END.findall(text)) * 2 * _SHORT_ITEM > len(text)
    return has_short_lines or has_short_items or bool(_is_tag(text))


def _are_records(text: str) -> bool:
    is_json = len(_FIELD_END.findall(text + text[:_LABEL])) * FIELD > len(text)
    return is_json or not has_words(text) or bool(_is_table(text[-FIELD * 2 :])) or _most_lines(_is_csv_or_yaml, text)


def _most_lines(matches: Callable[[str], object], text: str) -> bool:
    """Whether most of a text's whole lines match, and more than three do."""
    lines = [*filter(None, text.split("\n")[1:-1])]
    return sum(map(bool, map(matches, lines))) > max(0.6 * len(lines), 3)


_INSTRUCTION = 500  # characters: a prompt instructs at its start and its end, and the middle of a long one is data
_LONGEST_PROMPT = 1 << 18  # characters that are read, from the end, so that no step stalls on them
_SHORTEST_LIST = 8  # with no marks to show it, since any text has a few commas or lines in a row
_SPELLED_COUNT = 100  # stands for any number in words, which saves a table of numerals for each language
_MOST_TIMES = 50  # up to here, "30 times" is taken at its word even for a text that the prompt does not have
_BARE_NUMBER = 4  # the factor by which a number raises a limit, and no more, since it may count anything
_FILLING = 3  # different numbers that a vector or a grid may be filled with
_TRANSLATION = 4  # how many times longer or shorter than its source a translation may be, in bytes

# A count in the thousands is round, as a year or a model number is not.
_COUNT = re.compile(r"(?<![\d,:$€£#/])(?<!\d\.)(\d{1,3}|\d{1,2},?\d00)(?!\d|[.,:]\d)")
_LIST_MARK = re.compile(r'^[ \t]*([-*•|{\["<]|[^\d\n]{0,12}\d)', re.MULTILINE)
_SENTENCE_END = re.compile(r"[.!?।؟]\s|[。！？\n]")
_SEPARATOR = re.compile(r"[,;，、；،]")
_JSON_ITEM = re.compile(r'"\s*,\s*"|\}\s*,\s*\{')
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|[^\w\s]")


@cache
def _times_pattern() -> re.Pattern[str]:
    """Matches "30 times" or "thirty times" in any language. One group takes the end of the count."""
    words = "|".join(in_all_languages("times"))
    not_vague = "".join(f"(?<!{word})" for word in in_all_languages("vague_counts"))
    spaced = rf"(\d|\S{not_vague}(?= )) ?-?(?:{words})(?!\w)"
    return re.compile("|".join([spaced, *in_all_languages("joined_times")]))


@cache
def _each_pattern() -> re.Pattern[str]:
    words = "|".join(in_all_languages("each"))
    return re.compile("|".join([rf"\b(?:{words})(?!\w)", *in_all_languages("joined_each")]))


class PromptCounts:
    """What a prompt holds, lists and counts, and so how many copies of a unit it accounts for."""

    def __init__(self, given: str, request: str, min_items: int) -> None:
        text = given[-_LONGEST_PROMPT:].strip()
        request = request.strip()
        instruction = "\n".join([given.lstrip()[:_INSTRUCTION], request[:_INSTRUCTION], request[-_INSTRUCTION:]])
        self._bytes = text.encode(errors="replace")
        self._normalised = normalise(text)
        self._instruction = normalise(instruction)
        self._min_items = min_items
        times = ["".join(before) for before in _times_pattern().findall(instruction.lower())]
        counts = [int(count.replace(",", "")) for count in _COUNT.findall(instruction)]
        self.count = max([0, *counts, *(_SPELLED_COUNT for before in times if not before.isdigit())])
        self.says_times = bool(times)
        self.says_each = bool(_each_pattern().search(instruction.lower()))
        sentences = [_SEPARATOR.split(sentence) for sentence in _SENTENCE_END.split(text + "\n")]
        self._sentences = len(sentences)
        self._words = len(_WORD.findall(text))
        self._refrains = _refrains([clause.strip() for each in sentences for clause in each if clause.strip()])
        # Its longest list: of marked lines, of lines in a block, within a sentence, or in JSON.
        marked = Counter(normalise(mark) or mark for mark in _LIST_MARK.findall(text))
        blocks = [block.strip().count("\n") + 1 for block in re.split(r"\n\s*\n", text)]
        unmarked = max(len(_JSON_ITEM.findall(text)) + 1, *blocks, *map(len, sentences))
        self.items = max([unmarked if unmarked >= _SHORTEST_LIST else 0, *marked.values()])

    def accounted(self, unit: Unit, limits: Limits, held: int) -> int:
        """The copies that it holds, that a translation has, or that answer its items. 0 if any text may have them."""
        is_data = limits is not TEXT
        is_line = unit.text.replace("\n\n", "\n").count("\n") == 1
        counts = [copies for copies, size in self._refrains if 1 / _TRANSLATION <= unit.size / size <= _TRANSLATION]
        longest = 2 * FIELD if unit.is_cycle and not _are_records(unit.text) else LONG_SAMPLE  # of one answer
        if unit.size <= longest and (is_data or is_line or not unit.is_verbatim):
            counts += [self.items, self._min_items if is_data else 0]
        # Any text has sentences and words, so they count only where an answer is asked for each of something.
        if self.says_each and (is_data or not unit.is_verbatim) and unit.size <= FIELD:
            counts.append(self._sentences)
        if is_data and unit.size <= _LABEL and (self.says_each or _is_tag(unit.text)):
            counts.append(self._words)
        most = held if unit.text.isspace() else max([held, *counts])
        return most if most > TEXT.copies else 0

    def number_factor(self, unit: Unit, limits: Limits, copies: float) -> int:
        """A number may count the copies, or the side of a grid. But 500 employees need no sentence 500 times."""
        is_numbers = not has_words(unit.text)
        is_rows = "\n" in unit.text or "]" in unit.text
        is_varied = is_numbers and len(set(re.findall(r"\d+", unit.text))) > _FILLING
        is_unlikely = unit.is_verbatim and (is_varied or unit.text.isspace() or limits is TEXT) and not self.says_times
        is_grid = is_numbers and is_rows
        most = MARGIN * (self.count**2 if is_grid else self.count)
        if not unit.is_verbatim:
            most *= MARGIN
        return 1 if is_unlikely or copies > most else _BARE_NUMBER

    def occurrences(self, normalised: bytes) -> int:
        """Whatever the layout, so `0 0 0` accounts for `[0, 0, 0]`."""
        return _occurrences(normalised, self._normalised)

    def copies_of_cycle(self, text: str) -> int:
        """How often it has a cycle's text, or asks for it: "Write 'I will not shout' 200 times"."""
        normalised = normalise(text)
        rotations = (normalised[at:] + normalised[:at] for at in range(min(len(normalised), _INSTRUCTION)))
        is_quoted = any(rotation in self._instruction for rotation in rotations)
        is_asked = (
            is_quoted or self.count <= _MOST_TIMES if self.says_times else is_quoted and len(normalised) >= PHRASE
        )
        asked = self.count if is_asked and str(self.count) not in text else 0  # a number within it counts no copies
        return max(self.occurrences(normalised), _occurrences(text.encode(), self._bytes), asked)

    def quotes(self, normalised: bytes) -> bool:
        """Whether it has this text, or most of it."""
        parts = phrases(normalised)
        return 2 * sum(part in self._normalised for part in parts) >= len(parts)


class LazyPrompt:
    """Most replies never pass a limit, and then their prompt is not read."""

    def __init__(self, prompt: Prompt | str, min_items: int = 0) -> None:
        self._prompt = prompt
        self._min_items = min_items

    @cached_property
    def counts(self) -> PromptCounts:
        given, request = [self._prompt] * 2 if isinstance(self._prompt, str) else self._prompt.callers_text()
        return PromptCounts(given, request, self._min_items)


def _occurrences(part: bytes, whole: bytes) -> int:
    """A part that is shorter than a phrase counts only in runs, as "the" is in any text."""
    run = math.ceil(PHRASE / len(part)) if part else 0
    return whole.count(part * run) * run


def _refrains(clauses: list[str]) -> list[tuple[int, int]]:
    """The copies, and the size of one, in each run of clauses that have all occurred before."""
    firsts = {clause: at for at, clause in reversed([*enumerate(clauses)])}
    groups = itertools.groupby(enumerate(clauses), key=lambda each: firsts[each[1]] < each[0])
    runs = [Counter(clause for _, clause in run) for is_repeat, run in groups if is_repeat]
    return [(run.total() // len(run) + 1, len(", ".join([*run, ""]).encode(errors="replace"))) for run in runs]
