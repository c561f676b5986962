"""Model-written procedures, plans and songs: right answers that say little new for a long time."""

import itertools
import random

_RANDOM = random.Random(2)
_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth".split()
_GIFTS = """A partridge in a pear tree,Two turtle doves,Three French hens,Four calling birds,Five golden rings,\
Six geese a-laying,Seven swans a-swimming,Eight maids a-milking,Nine ladies dancing,Ten lords a-leaping,\
Eleven pipers piping,Twelve drummers drumming""".split(",")
_LONG_CHORUS = """[Chorus]
So light the lamps along the shore, and leave the harbour open wide,
We are not waiting any more, we sail upon the morning tide.
And if the wind should call my name, and carry me across the foam,
I know the stars will look the same, and one of them will lead me home.

"""
_VERSES = [
    "[Verse]\nMy father mended nets all night\nWith salt and tar upon his hands\n\n",
    "[Verse]\nMy mother kept a candle bright\nAnd dreamed of warmer, greener lands\n\n",
    "[Bridge]\nBut years go by like winter geese\nWho never ask us for our leave\n\n",
    "[Verse]\nNow children of my own can sing\nThe tune that taught me how to grieve\n\n",
]


def _hanoi(disks, source="A", spare="B", target="C"):
    if not disks:
        return []
    before, after = _hanoi(disks - 1, source, target, spare), _hanoi(disks - 1, spare, source, target)
    return [*before, (disks, source, target), *after]


def _moves(template, disks, pegs="ABC"):
    return "".join(template.format(*move, step=step) for step, move in enumerate(_hanoi(disks, *pegs), 1))


def _collatz(number):
    while number > 1:
        after = 3 * number + 1 if number % 2 else number // 2
        how = "odd, so multiply it by 3 and add 1" if number % 2 else "even, so divide it by 2"
        yield f"{number} is {how}, which gives {after}.\n"
        number = after


def _bubble_sort(values):
    for end in range(len(values) - 1, 0, -1):
        yield f"\nPass {len(values) - end}:\n"
        for at in range(end):
            left, right = values[at : at + 2]
            values[at : at + 2] = sorted([left, right])
            yield f"- Compare {left} and {right}: {'swap them' if left > right else 'no swap is needed'}. {values}\n"


def _training(weeks):
    for week in range(1, weeks + 1):
        yield f"\n### Week {week}\n"
        for day, kind in zip(_DAYS, itertools.cycle(["an easy run", "a tempo run", "a long run"])):
            yield f"- {day}: {kind} of {week + _RANDOM.randrange(3, 9)} km, followed by stretching\n"


def _interest(years, balance=10_000.0):
    for year in range(1, years + 1):
        earned, balance = balance * 0.04, balance * 1.04
        yield f"In year {year} the account earns ${earned:,.2f} of interest, so the balance is ${balance:,.2f}.\n"


def _long_addition(digits, carry=0):
    for place in range(1, digits + 1):
        left, right = _RANDOM.randrange(10), _RANDOM.randrange(10)
        total = left + right + carry
        yield f"Column {place}: {left} + {right} + {carry} = {total}. Write {total % 10} and carry {total // 10}.\n"
        carry = total // 10


_PRIMES = [number for number in range(2, 180) if all(number % factor for factor in range(2, number))]
_TESTS = [(_RANDOM.randrange(99), _RANDOM.randrange(99)) for _ in range(20)]

WORKING = {
    "hanoi": ("Solve the Towers of Hanoi for 7 disks.", _moves("Move disk {} from {} to {}\n", 7)),
    "hanoi of 8 disks": ("", _moves("Move disk {} from {} to {}\n", 8)),
    "hanoi in sentences": ("", _moves("{step}. Move disk {} from Peg {} to Peg {}.\n", 7, "123")),
    "hanoi in German": ("", _moves("- Lege die Scheibe {} von Stab {} auf Stab {}.\n", 6)),
    "hanoi as JSON": ("", "[" + _moves('[{}, "{}", "{}"], ', 8)[:-2] + "]"),
    "collatz": ("Follow the Collatz sequence from 27.", "".join(_collatz(27))),
    "bubble sort": ("Trace a bubble sort.", "".join(_bubble_sort(_RANDOM.sample(range(99), 9)))),
    "trial division": (
        "Is 32003 a prime?",
        "".join(f"Dividing 32003 by {prime} leaves a remainder of {32003 % prime}.\n" for prime in _PRIMES),
    ),
    "long addition": ("Add these two numbers.", "".join(_long_addition(30))),
    "a training plan": ("Give me a 16-week marathon plan.", "".join(_training(16))),
    "a training plan of no length": ("Get me ready for a 10K.", "".join(_training(8))),
    "a training plan of its own length": ("Get me ready.", "Here is a 16-week plan.\n" + "".join(_training(16))),
    "compound interest": ("What will my savings be worth in 30 years?", "".join(_interest(30))),
    "unit tests": (
        "Write tests for add().",
        "```python\n"
        + "".join(
            f"def test_add_{n}(self):\n    result = add({a}, {b})\n    self.assertEqual(result, {a + b})\n\n"
            for n, (a, b) in enumerate(_TESTS)
        ),
    ),
    "a cumulative song": (
        "What are the words of The Twelve Days of Christmas?",
        "".join(
            f"On the {day} day of Christmas my true love sent to me\n" + "\n".join(_GIFTS[at::-1]) + "\n\n"
            for at, day in enumerate(_ORDINALS)
        ),
    ),
    "a song that ends as it began": ("Write a song.", _VERSES[0] + _LONG_CHORUS * 2 + _LONG_CHORUS[:44] + "."),
    "a long chorus": ("Write a song.", "".join(verse + _LONG_CHORUS for verse in _VERSES) + _LONG_CHORUS),
}
