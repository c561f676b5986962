"""What a text says, less what a loop may change from turn to turn without saying more."""

import re
from collections import Counter

PHRASE = 16  # bytes of wording, about three words: anything shorter comes again by chance
_LONGEST_ROW = 48  # numbers in one turn of a count
_COUNTED_SHARE = 0.9  # a count may start again now and then, as days do each month
_NUMBER_GAP = 100  # characters for each number, beyond which numbers are not what a text is about
_ROWS = 200  # bytes of wording: a few rows, or a long one
_MOVES = 128  # the last steps that are compared
_FEW_MOVES = 8  # so many steps may come again by chance, with none of them twice running
_LARGE = 99
_DIGITS = 18  # of a number that are compared

_ID = (
    r"(?=[A-Za-z0-9]{8})[A-Za-z0-9]*?(?:[0-9][A-Za-z]|[a-z][A-Z][a-z]?[A-Z0-9]|[A-Z]{2}[a-z]{1,2}[A-Z0-9])[A-Za-z0-9]*"
)
_ITEM_LABEL = r"(?:[IVXLC]+|[ivxlc]+|[A-Za-z]{1,2})(?=[.)])"
_CHINESE_DIGITS = "〇零一二三四五六七八九十百千"
_NUMERAL = re.compile(rf"(?<![A-Za-z0-9])(?:({_ID})|{_ITEM_LABEL})|\d+:\d\d[\d:.,]*|(\d+)|[{_CHINESE_DIGITS}]+")
_may_have_numeral = re.compile(rf"[\d.)A-Z{_CHINESE_DIGITS}](?<![ ][A-Z])").search
_ROW_END = re.compile(r"\n|[\]}],")
_STEP_NUMBER = re.compile(r"^\D{0,12}\d+\W{0,2}[.:)]")
_twice_running = re.compile(r"(?s)(.+)\1").search
_SIGNS = re.compile(r"\\[nrt]|[\W_]+")
_LEAD_BYTES = bytes(range(0xC0, 0x100))


def spaced_wording(text: str) -> bytes:
    """The words of a text in lower case, with "0" for each number, time, id or item label, in any script.

    Less UTF-8's lead bytes, a letter of an alphabet takes one byte and a Chinese character two, so that a length
    holds about as much in any language.
    """
    if _may_have_numeral(text):
        text = _NUMERAL.sub("0", text)
    return _SIGNS.sub(" ", text).lower().encode().translate(None, _LEAD_BYTES)


def wording(text: str) -> bytes:
    return spaced_wording(text).replace(b" ", b"")


def has_words(text: str) -> bool:
    return bool(wording(text).strip(b"0"))


def numbers_in(text: str) -> list[int]:
    return [int(digits[-_DIGITS:]) for _, digits in _NUMERAL.findall(text) if digits]


def has_new_numbers(text: str) -> bool:
    """Whether a text is full of numbers that do more than count, as "7 of 20, 8 of 20, 9 of 20" do not."""
    if not has_words(text) and any(name for name, _ in _NUMERAL.findall(text)):
        return True  # a list of ids, or base64
    numbers = numbers_in(text)
    for row in range(1, min(_LONGEST_ROW, len(numbers) // 3) + 1):
        counts = [a - b == b - c for a, b, c in zip(numbers, numbers[row:], numbers[2 * row :], strict=False)]
        if sum(counts) >= _COUNTED_SHARE * len(counts):
            return False
    return len(numbers) * _NUMBER_GAP > len(text)


def has_results(text: str) -> bool:
    """Whether it is full of large numbers that differ, as a calculation is, where a search in circles has few."""
    numbers = set(numbers_in(text))
    return sum(number > _LARGE and number - 1 not in numbers for number in numbers) * _NUMBER_GAP > len(text)


def distinct_share(text: str) -> float:
    """Of a text's rows, those that are like no other, as in a truth table or a calculation. 0 if it has few."""
    rows = _rows(text)
    return len(set(rows)) / len(rows) if len(rows) * _ROWS > len(text) else 0


def has_new_moves(text: str) -> bool:
    """Whether it is a few steps of one form, with no run of them twice running, as the Towers of Hanoi are solved."""
    steps = [_STEP_NUMBER.sub("", row) for row in _rows(text)[-_MOVES:-1][1:]]
    counts = Counter(steps)
    sizes = sorted(map(len, counts))
    if len(steps) <= len(counts) + _FEW_MOVES or sizes[-1] - sizes[0] > sizes[0] // 4:
        return False
    names = {step: chr(at) for at, step in enumerate(counts)}
    is_mixed = 3 * max(counts.values()) <= len(steps)  # as one line under changing times is not
    return is_mixed and not _twice_running("".join(map(names.__getitem__, steps)))


def _rows(text: str) -> list[str]:
    return [row for row in _ROW_END.split(text) if row.strip()]


def has_new_order(text: str) -> bool:
    """Whether a text ends in old words in a new order, as a list of permutations or of labels does."""
    spaced = spaced_wording(text)
    return spaced.count(spaced[-_ROWS:]) == 1


def phrases(said: bytes) -> list[bytes]:
    return [said[at : at + PHRASE] for at in range(0, len(said) - PHRASE + 1, PHRASE)]
