import contextlib
import html
import json
import pickle
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safedecode import Span, classify
from safedecode._reading import Reader
from safedecode._reading.json_grammar import JsonState, advance
from safedecode._reading.reader import split_reply
from safedecode._reading.words import EVERYTHING
from tests.strategies import json_values, replies
from tests.support import read_rows, shared_path


def marked(text):
    """The text with each span that is not prose in «mode:…»."""
    parts = [(span.mode, text[span.start : span.end]) for span in classify(text)]
    return "".join(part if mode == "prose" else f"«{mode}:{part}»" for mode, part in parts)


@pytest.mark.parametrize(
    "expected",
    [
        "Plain prose, with [1], [2, 3], {name} and a [link](url).",
        "Call «code:`f(x)`» or «code:``a`b``», not `this.",
        "Try:\n«code:```py\nx = 1\n```»\nDone.",
        "«code:~~~~\n~~~\n~~~~»\nDone.",
        "1. Run:\n\n   «code:```sh\n   ls\n   ```»\n2. Done.",
        "> «code:```\n> ls\n> ```»\n\nDone.",
        "Windows:\r\n«code:```c\r\nint x;\r\n```\r»\nDone.",
        'Here «json:{"a": [1, "}"]}» it is.',
        '«json:{"a": 1}\n{"a": 2}\n»',
        "«json:[1, 2]»\nThat is all.",
        "«json:[]»",
        "[1] Smith, 2020.",
        '«json:```json\n{"a": 1}\n```»\nDone.',
        '«json:```\n[{"a": 1}]\n```»',
        "«code:```\n[1, 2].map(f)\n```»",
        '> «json:{\n> "a": 1\n> }»\n\nDone.',
        '«json:{"a": [1, 2,], "b": None, // why\n "c": 3}» Done.',
        '«json:{"a": 1,» and then it forgot the rest.',
        '«json:{"a": "never closed»\n\nA new paragraph.',
        "<think>\nLet me see.\n</think>\nYes.",
        'Sure.«json:<tool_call>\n{"name": "f"}\n</tool_call>» Done.',
        '«code:<tool_call>\n<function=f>\n<parameter=x>\n{"a": 1}\n</parameter>\n</function>\n</tool_call>»',
        "Write «code:`<tool_call>`» first.",
        "Like so:\n«code:def f(x):\n    return x\n\nprint(f(1))\n\n»That prints a number.",
        "«code:const n = 1;\nconsole.log(n);\n»And that is it.",
        "«code:SELECT name\nFROM users\nORDER BY name DESC;\n\n»This lists the names.",
        "«code:--- a/x.py\n+++ b/x.py\n@@ -1 +1 @@\n-old words\n+new words\n»Apply it.",
        "We get «code:$x^2 + y$» and «code:\\(a\\)» for $5 or $10.",
        "«code:$$\n\\sum_i x_i\n$$»\nSo.",
        "«code:\\begin{align}\na &= b\n\\end{align}»",
        "Text.\n\n«code:    indented\n»Text.",
        "a.txt\n«code:<<<<<<< SEARCH\nThe old line is it.\n\n```\n=======\nA new one.\n>>>>>>> REPLACE\n»That is all.",
        "<diff>\n«code:------- SEARCH\nInstall the package.\n=======\nRemove it.\n+++++++ REPLACE\n»</diff>",
        "«code:*** Begin Patch\n*** Update File: a.md\n@@ intro\n ```\n-An old line.\n*** End Patch\n»That is all.",
        "«code:select u.name, count(*) as n\nfrom users u\nhaving n is not null and true;\n\n»This counts them all.",
        "«code:select name\nfrom users»",
        "«code:with recent as (\n  select a from b\n)»",
        "«code:update users set name = 'x';\ndelete from users where id = 1;»",
        "«code:create table if not exists users (\n id int\n);»",
        "«code:FROM python:3.12-slim AS build\nWORKDIR /app\n\nRUN pip install flask\n\n»Build it with docker.",
        "FROM THE DESK OF Bob\nRUN for your life!\nCOPY that, over.",
        "- select all\n- update drivers\n\ndelete from the list any twins.\ncreate table decorations for it.",
        "import duties rose, and class sizes fell.\nselect one from each.",
        "«code:import os\n»> «code:SELECT 1»",
        "# A ` heading\nends its ` line.",
        '«json:{"a": 1,»\n  «code:```py\nx\n  ```»',
        "- «code:```\n  x\n»«code:```py\ny»",
        "<p>Hi</p>\n«code:<script>\nlet a\n</script>»",
    ],
)
def test_spans(expected):
    assert marked(re.sub("«\\w+:|»", "", expected)) == expected


@pytest.mark.parametrize(
    ("call", "mode"),
    [
        ('<|python_tag|>{"name": "f", "parameters": {"q": "x"}}', "json"),
        ('<|python_tag|>search.call(query="x")', "code"),
        ('<function=f>{"q": "x"}</function>', "json"),
        ('<tool_call>\n{"name": "f", "arguments": {"q": "x"}}\n</tool_call>', "json"),
        ('[TOOL_CALLS][{"name": "f", "arguments": {"q": "x"}}]', "json"),
        ('[TOOL_CALLS]f[ARGS]{"q": "x"}', "json"),
        (
            '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{"q": "x"}'
            "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
            "json",
        ),
        ("<start_function_call>call:f{q:<escape>x<escape>}<end_function_call>", "code"),
        ('<|tool_call>call:f{q:<|"|>x<|"|>}<tool_call|>', "code"),
        ('```tool_code\nf(q="x")\n```', "code"),
        ('<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"q": "x"}<|call|>', "json"),
        ('to=functions.f<|channel|>commentary json<|message|>{"q": "x"}<|call|>', "json"),
    ],
)
def test_tool_calls_of_each_chat_format_are_protected_whole(call, mode):
    assert marked("Sure.\n" + call) == f"Sure.\n«{mode}:{call}»"
    reader = Reader()
    reader.feed(call[: call.rindex("x") + 1].encode())
    assert reader.zone.name == "CODE"


@pytest.mark.parametrize(
    ("opener", "closer"),
    [
        ("<think>", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<|channel>thought\n", "<channel|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_reasoning_of_each_chat_format_is_prose_and_ends(opener, closer):
    reader = Reader()
    reader.feed(f"{opener}Let me see".encode())
    assert (reader.mode, reader.zone.name, reader.to_content.strip()) == ("prose", "TEXT", closer)
    reader.feed(f"\n```py\nunclosed{closer}So".encode())
    assert (reader.mode, reader.zone.name, reader.to_content) == ("prose", "TEXT", "")


def test_a_comment_inside_an_edit_is_code_like_the_rest():
    reader = Reader()
    reader.feed(b"```python\n<<<<<<< SEARCH\nx = 1  # the")
    assert reader.zone.name == "CODE"
    reader.feed(b' price\n=======\n"""\n>>>>>>> REPLACE\n# the')
    assert reader.zone.name == "TEXT"


@pytest.mark.parametrize(
    ("line", "labels"),
    [
        ("2. positive", [("positive",)]),
        ("- Very good", [("very", "good")]),
        ("3. The lamp came two days early - positive", [("positive",)]),
        ("3. The well-made lamp came two days early", []),
    ],
)
def test_a_short_line_or_what_follows_an_items_dash_is_a_label(line, labels):
    reader = Reader()
    reader.feed(f"{line}\n".encode())
    assert list(reader.words.ended_labels) == labels


def test_a_fork_does_not_grow_with_the_reply():
    sizes = []
    for count in (1000, 9000):
        reader = Reader()
        reader.feed(b"Use `x` here.\n\n" * count)
        sizes.append(len(pickle.dumps(reader.fork())))
    assert sizes[1] - sizes[0] < 20  # its offsets have more digits


@given(replies, st.integers(0, 40))
def test_the_short_way_and_a_fork_lead_to_the_same_place(text, fork_at):
    def place(reader):
        document = reader.document and (reader.document.path, reader.document.text, reader.document.end)
        words = [getattr(reader.words, name) for name in reader.words.__slots__]
        return reader.mode, reader.zone, reader.part, reader.closer, reader.at_line_start, words, document

    quick, slow = Reader(), Reader()
    for at, token in enumerate(re.findall(r" ?\w+| {2,}|\n +|[^\w\s]{1,2}|.", text, re.DOTALL)):
        if at == fork_at:
            quick, left = quick.fork(), quick
            left.feed(b' other" words}\n```\n')
        quick.feed(token.encode(), 0)
        slow._triggers = EVERYTHING
        slow.feed(token.encode())
        assert place(quick) == place(slow)


def test_offsets_are_in_characters_and_the_language_is_named():
    assert classify("é😀\n```rust\n北\n```") == [Span("prose", 0, 3), Span("code", 3, 16, "rust")]
    assert classify("") == []
    with pytest.raises(TypeError, match="bytes"):
        classify(b"text")


def test_fences_and_code_spans_agree_with_commonmark():
    def essence(code):
        return re.sub(r"[\s`~>]", "", code)

    for row in read_rows(shared_path("data/fences.jsonl")):
        text = row["markdown"]
        ours = [text[span.start : span.end] for span in classify(text) if span.mode != "prose"]
        bodies = [re.sub(r"\A(`{3,}[^`\n]*|~{3,}.*)\n", "", code) for code in ours]
        theirs = re.findall(r"<code[^>]*>(.*?)</code>", row["html"], re.DOTALL)
        assert list(map(essence, bodies)) == [essence(html.unescape(code)) for code in theirs], row["example"]


def test_unfenced_programs_and_tool_calls_are_recognised():
    def mode_share(texts, mode):
        sizes = (span.end - span.start for text in texts for span in classify(text) if span.mode == mode)
        return sum(sizes) / sum(map(len, texts))

    programs = [row["prompt"] + row["canonical_solution"] for row in read_rows(shared_path("data/humaneval.jsonl"))]
    calls = ["\n".join(map(json.dumps, row["calls"])) for row in read_rows(shared_path("data/tools.jsonl"))]
    assert mode_share(programs, "code") >= 0.95
    assert mode_share(calls, "json") >= 0.99


@given(replies, st.data())
def test_spans_tile_the_text_however_it_is_split(text, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    spans = classify(text)
    replies = [split_reply(Reader(), [(None, piece) for piece in pieces]) for pieces in (chunks, text)]
    assert replies[0] == replies[1]
    assert replies[0].spans == spans
    assert "".join(text[span.start : span.end] for span in spans) == text


@given(replies, st.binary(max_size=3), replies)
def test_the_place_does_not_depend_on_how_bytes_arrive(head, noise, tail):
    data = head.encode() + noise + tail.encode()
    whole, piecemeal = Reader(), Reader()
    whole.feed(data)
    for byte in data:
        piecemeal.feed(bytes([byte]))
    assert (whole.mode, whole.zone, whole.words.recent) == (piecemeal.mode, piecemeal.zone, piecemeal.words.recent)


@given(json_values, st.integers(0, 200), st.integers(0, 2), st.text('[]{}",:\\-+.eE01tfnu \n\x01', max_size=2))
def test_the_json_grammar_agrees_with_json_loads(value, at, deleted, inserted):
    text = json.dumps(value)
    at %= len(text)
    text = text[:at] + inserted + text[at + deleted :]
    state, is_valid = JsonState(), False
    for char in text:
        state = state and advance(state, char)
    with contextlib.suppress(ValueError):
        is_valid = [json.loads(text)]
    assert bool(state and state.complete) == bool(is_valid)


@pytest.mark.parametrize(
    "text",
    [
        "[" * 10_000,
        '{"a": ' * 10_000,
        "> " * 10_000,
        "- " * 10_000,
        "`" * 50_000,
        "a" * 100_000,
        "$a " * 10_000,
        "<a " * 10_000,
    ],
    ids=lambda text: text[:6],
)
def test_text_past_every_limit_is_still_read(text):
    assert classify(text)[-1].end == len(text)


def test_json_a_thousand_deep_is_one_document():
    assert classify('{"a": [' * 500 + "]}" * 500 + " Done.")[0] == Span("json", 0, 4500, "json")
