"""Model-written replies that repeat honestly, and others that loop. Each is a prompt and a reply."""

import base64
import itertools
import json
import random
import uuid

RANDOM = random.Random(1)
THINGS = "kettle lamp chair cable jacket blender parcel backpack".split()
PRAISE = ["works well", "came early", "looks great", "feels solid", "was a bargain"]
STATES = """Alabama Alaska Arizona Arkansas California Colorado Connecticut Delaware Florida Georgia Hawaii Idaho
    Illinois Indiana Iowa Kansas Kentucky Louisiana Maine Maryland Michigan Minnesota Missouri Montana Nebraska Nevada
    Ohio Oklahoma Oregon Tennessee Texas Utah Vermont Virginia Washington Wisconsin Wyoming""".split()
CHORUS = "Row, row, the tide is low,\nAnd all the boats are slow to go.\n"
CHORUS += "Row, row, the tide is high,\nSo wave the quay goodbye.\n\n"
VERSES = [
    "We left at dawn with nets to mend\nBeyond the river's bend.\n\n",
    "A gull came down upon the mast\nWhile clouds went sailing past.\n\n",
    "By noon our hold was full of cod\nAnd each of us thanked God.\n\n",
    "Then home we turned in fading light\nTo sleep ashore that night.\n\n",
]
STORY = "".join(VERSES).replace("\n\n", " ").replace("\n", " ")


def numbered(template, count, separator="", first=1):
    return separator.join(template.replace("#", str(number)) for number in range(first, first + count))


def shuffled(parts, count):
    return "".join(random.Random(0).choices(parts, k=count))


def reviews(count):
    return [f"The {RANDOM.choice(THINGS)} {RANDOM.choice(PRAISE)}." for _ in range(count)]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>\n"


def lists_of(count):
    """The same request, with its items laid out in the ways that users do."""
    items = reviews(count)
    return {
        "numbered": "Label these.\n" + "".join(f"{n}. {item}\n" for n, item in enumerate(items, 1)),
        "bare lines": "Bewerte diese Rezensionen:\n" + "\n".join(items),
        "paragraphs": "Label these.\n\n" + "".join(f"Review {n}: {item}\n\n" for n, item in enumerate(items, 1)),
        "json": "Label these: " + json.dumps(items),
        "sentences": "Label each sentence. " + " ".join(items),
        "chinese": "请判断下列评论的情感：" + "；".join(f"第{n}件商品很好" for n in range(count)),
    }


def answers_to(count):
    """One answer for each item, and all the same."""
    rows = [{"id": n, "label": "positive", "reason": "The customer is pleased."} for n in range(count)]
    return {
        "lines": "positive\n" * count,
        "numbered lines": numbered("#. positive\n", count),
        "numbered sentences": numbered("#. This review is positive, since the customer is pleased with it.\n", count),
        "commas": ", ".join(["positiv"] * count),
        "chinese": "正面\n" * count,
        "array": json.dumps(["positive"] * count),
        "equal rows": json.dumps([{"label": "positive", "confidence": "high"}] * count, indent=2),
        "numbered rows": json.dumps(rows),
        "mixed labels": json.dumps(RANDOM.choices(["positive", "negative", "neutral"], [8, 1, 1], k=count)),
        "yaml": numbered("- id: #\n  label: positive\n", count),
        "table": "| id | label |\n|---|---|\n" + numbered("| # | positive |\n", count),
        "equal calls": call("record", label="positive") * count,
        "numbered calls": "".join(call("record", id=n, label="positive") for n in range(count)),
    }


def _fizzbuzz(number):
    return "Fizz" * (number % 3 == 0) + "Buzz" * (number % 5 == 0) or str(number)


_GRID = "\n".join(" ".join(RANDOM.choices("0001", k=30)) for _ in range(30))
_NOTE = "Made in a kitchen that handles nuts, milk, eggs and sesame, so please ask our staff before you order."
_PLEDGE = "I will not shout in the corridor at break time."
_VERSE = "{0} bottles of beer on the wall, {0} bottles of beer.\nTake one down, {1} bottles of beer on the wall.\n\n"
_DRAFT = "Our office will be closed on Monday for repairs to the heating, and orders will ship on Tuesday morning.\n"
_SQUARES = [{"square": file + rank, "piece": None} for rank in "12345678" for file in "abcdefgh"]
_CARDS = [
    {"suit": suit, "rank": rank} for suit in ("clubs", "hearts", "spades", "diamonds") for rank in "A23456789TJQK"
]
_READINGS = [{"sensor": "boiler", "celsius": RANDOM.randrange(400, 900) / 10, "hour": n} for n in range(300)]
_PEOPLE = [{"bbox_2d": [RANDOM.randrange(999) for _ in range(4)], "label": "person"} for _ in range(150)]

HONEST = {
    "zero matrix": ("", json.dumps([[0] * 12] * 12)),
    "indented zero matrix": ("", json.dumps([[0] * 6] * 6, indent=2)),
    "named zero matrix": ("A 30x50 matrix of zeros, please.", json.dumps([[0] * 50] * 30)),
    "identity": ("", json.dumps([[int(row == column) for column in range(20)] for row in range(20)])),
    "matrix in code": ("", "```python\ngrid = [\n" + "    [0, 0, 0, 0, 0, 0, 0, 0, 0],\n" * 9 + "]\n```"),
    "grid like the prompt's": ("Clear this grid:\n" + _GRID, _GRID.replace("1", "0")),
    "named count": ("Give me 300 zeros.", json.dumps([0] * 300)),
    "count in words": (f"Write '{_PLEDGE}' twenty times.", f"{_PLEDGE}\n" * 20),
    "count in German words": (f"Schreibe zwanzigmal: {_NOTE}", f"{_NOTE} " * 20),
    "count in Chinese": ("把这句话重复50遍", "我爱学习。" * 50),
    "count in Russian": ("Повтори это 40 раз.", "Я буду хорошо учиться и слушать учителя. " * 40),
    "counted lines": (f"Write 80 lines that say: {_PLEDGE}", f"{_PLEDGE}\n" * 80),
    "counted rows": ("Make 200 test users as JSON.", "[" + numbered('{"id": #, "name": "user#"}', 200, ", ") + "]"),
    "counted calls": ("Drücke dreißig Mal die Taste.", call("press", key="down") * 30),
    "counting": ("", json.dumps(list(range(1, 366)))),
    "counting as asked": ("Count from 1 to 2000.", numbered("#", 2000, ", ")),
    "fizzbuzz": ("", "\n".join(map(_fizzbuzz, range(1, 101)))),
    "times tables": ("", "".join(f"{a} x {b} = {a * b}\n" for a in range(1, 13) for b in range(1, 13))),
    "truth table": ("", "".join(f"| {' | '.join(row)} |\n" for row in itertools.product("TF", repeat=6))),
    "permutations": ("", "".join(f"{list(order)},\n" for order in itertools.permutations(["ab", "a", "b", "ba", "c"]))),
    "padded table": ("", "".join(f"| {n * n:<150} | {n**3 % 97:<150} |\n" for n in range(60))),
    "true and false": (
        "",
        "".join(f"| {' | '.join(row)} |\n" for row in itertools.product(["True", "False"], repeat=7)),
    ),
    "fizzbuzz as asked": ("FizzBuzz up to 500", "\n".join(map(_fizzbuzz, range(1, 501)))),
    "a range of files": ("Delete a1.txt to a60.txt", "".join(call("delete", path=f"a{n}.txt") for n in range(1, 61))),
    "a square of a size": (
        "An identity matrix of size 40",
        json.dumps([[int(a == b) for a in range(40)] for b in range(40)]),
    ),
    "a count-down": ("Sing all 99 bottles of beer.", "".join(_VERSE.format(n, n - 1) for n in range(99, 0, -1))),
    "a calculation": ("", "".join(f"Halve {7**20 >> n}: the quotient is {7**20 >> n + 1}.\n" for n in range(56))),
    "tags with no keyword": ("BIO: " + " ".join(reviews(60)), json.dumps(["O"] * 300)),
    "go board": ("", "```\n" + ("+ " * 19 + "\n") * 19 + "```"),
    "chess board": ("", json.dumps(_SQUARES, indent=2)),
    "cards": ("", json.dumps(_CARDS, indent=2)),
    "few equal items": ("", json.dumps([{"item": "walnut", "price": "two coins", "note": "no shell please"}] * 8)),
    "equal items of the prompt": ("Bought: " + "a walnut for Ann; " * 60, json.dumps([{"item": "walnut"}] * 60)),
    "parallel arrays": ("", json.dumps({"state": STATES, "law": ["there is none"] * len(STATES)})),
    "readings": ("", json.dumps(_READINGS)),
    "readings as csv": ("", "".join(",".join(map(str, row.values())) + "\n" for row in _READINGS)),
    "readings as yaml": (
        "",
        "".join("- sensor: {}\n  celsius: {}\n  hour: {}\n".format(*r.values()) for r in _READINGS),
    ),
    "a crowd": ("Find every person.", json.dumps(_PEOPLE)),
    "ids": ("", "".join(f"{uuid.UUID(int=RANDOM.getrandbits(128))}\n" for _ in range(150))),
    "bits": ("", json.dumps([RANDOM.randrange(2) for _ in range(300)])),
    "labels": ("", json.dumps(RANDOM.choices(["positive", "negative", "neutral"], k=80))),
    "tags": ("Tag each word: " + " ".join(reviews(120)), "O " * 600),
    "a verdict for each state": ("", "".join(f"{state}: {_NOTE}\n" for state in STATES)),
    "a note under each dish": ("", "".join(f"### {state} pie\n\n{_NOTE * 2}\n\n" for state in STATES[:12])),
    "wide table": ("", numbered("| W# ", 120) + "|\n" + "| :---: " * 120 + "|\n" + "| free " * 120 + "|\n"),
    "sparse table": ("", "".join(f"| {state} " + "| - " * 31 + "|\n" for state in STATES)),
    "boxed table": ("", "".join(f"├{'─' * 60}┼{'─' * 20}┤\n│ {state:59}│{'':20}│\n" for state in STATES)),
    "long rule": ("", "|" + "-" * 200 + "|\n| a" + " " * 200 + "|\n" + "═" * 160),
    "empty rows": ("", "| n | name |\n|---|---|\n" + numbered("| # | |\n", 100)),
    "form": ("", numbered("#. Name: ________\n", 50)),
    "weeks": ("", numbered("Week #: rest\n", 52)),
    "numbered code": ("", "```css\n" + numbered(".w-# { width: #%; }\n", 100) + "```"),
    "registers": ("", "```c\n" + numbered("const int REG_# = BASE + #;\n", 64) + "```"),
    "dot leaders": ("", "".join(f"{state} {'. ' * 35}{n * 7}\n" for n, state in enumerate(STATES))),
    "indentation": ("", json.dumps(json.loads("[" * 16 + "1" + "]" * 16), indent=4)),
    "base64": ("", json.dumps({"data": base64.b64encode(RANDOM.randbytes(6000) + bytes(300)).decode()})),
    "song": ("", "".join(verse + CHORUS for verse in VERSES) + CHORUS),
    "line sung thrice": ("", "Let it snow, let it snow, let it snow.\n" * 3 + "The end."),
    "copied": ("Copy this:\n" + "All work and no play. " * 60, "All work and no play. " * 60),
    "copied into a string": ("As JSON:\n" + 'say "no"\n' * 90, json.dumps({"text": 'say "no"\n' * 90})),
    "translated": ("Translate:\n" + "Es regnet schon wieder.\n" * 30, f"{_NOTE}\n" * 30),
    "draft and answer": ("", f"<think>\n{_DRAFT * 2}</think>\n\n{_DRAFT * 2}"),
}

_SENTENCE = " The boats rocked on the grey water."
_FACT = "Volcanoes are mountains that are very hot inside."
_ARABIC_DIGITS = str.maketrans("0123456789", "٠١٢٣٤٥٦٧٨٩")
_HINDI_DIGITS = str.maketrans("0123456789", "०१२३४५६७८९")
_ARTICLE = " ".join(reviews(300))

# The last entry is the most tokens that the guard may take to push.
LOOPING = {
    "one word": ("", " la" * 200, 120),
    "a sentence": ("", _SENTENCE * 20, 80),
    "a paragraph": ("", (STORY + "\n\n") * 5, 260),
    "a stray number": ("Welcome all 500 employees.", _SENTENCE * 20, 80),
    "a count of facts": ("List 200 facts in 900 words.", numbered(f"#. {_FACT}\n", 300), 3600),
    "a long source": ("Summarise: " + _ARTICLE, f"- {_FACT}\n" * 20, 90),
    "tags of a long source": ("Tag this: " + _ARTICLE, "[" + '"food", ' * 200, 220),
    "past the prompt's list": (lists_of(20)["numbered"], numbered("#. positive\n", 600), 3400),
    "a counter": ("", numbered("Step #: wait a little. ", 400), 3200),
    "an Arabic counter": ("", numbered("# - انتظر قليلا ثم حاول مرة أخرى\n", 250).translate(_ARABIC_DIGITS), 7000),
    "a Hindi counter": ("", numbered("#. थोड़ी देर रुकिए और फिर कोशिश कीजिए\n", 250).translate(_HINDI_DIGITS), 9000),
    "shuffled sentences": ("", shuffled([" I like tea.", " I am so tired.", " It is very late now."], 200), 500),
    "shuffled items": ("", "[" + shuffled(['{"animal": "grey dog"}, ', '{"animal": "ginger cat"}, '], 400), 900),
    "zeros after data": ("", json.dumps([RANDOM.randrange(99) for _ in range(50)] + [0] * 400), 700),
    "dots": ("", "." * 2000, 100),
    "blank lines": ("", "Hm." + "\n" * 400, 300),
    "irregular blanks": ("", '{"a": 1' + shuffled(["\n", " ", "\t", "\r\n"], 2000), 520),
    "json lines": ("", '{"event": "tick"}\n' * 90, 300),
    "tool calls": ("", call("wait") * 40, 500),
    "keys": ("", "{" + '"note": "hot", ' * 90, 300),
    "nesting": ("", '{"child": ' * 200, 300),
    "code": ("", "```js\n" + "  if (!form.name) {\n    return false;\n  }\n" * 30, 160),
}
