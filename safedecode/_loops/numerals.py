"""English numbers written as words, which count as digits do."""

_VALUES = [*range(2, 20), *range(20, 101, 10)]
_CARDINALS = """two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
    eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety hundred"""
_ORDINALS = """first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth
    fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"""

CARDINALS = dict(zip(_CARDINALS.split(), _VALUES, strict=True))
# For a token that is such a word, the same in digits.
IN_DIGITS = {
    (space + spelling).encode(): f"{space}{value}".encode()
    for word, value in [*CARDINALS.items(), *zip(_ORDINALS.split(), range(1, 21), strict=True)]
    for space, spelling in ((" ", word), (" ", word.capitalize()), ("", word.capitalize()))
}
