"""What a stream holds back, and where it can rewind to."""

import json

import pytest

from harness.loop_cases import STORY, numbered, shuffled
from safedecode._loops.guard import MOST_HELD
from safedecode._vocabulary import Vocabulary
from tests.loops.support import CLICK, SENTENCE, start
from tests.support import ROOT


def stream(tokenizer, text, *prompt):
    """As a host does it. Returns the text that is kept if a loop is rewound, and the bytes held after each token."""
    vocabulary = Vocabulary.of(tokenizer)
    sequence, tokens, shown, held = start(vocabulary, *prompt), vocabulary.spell(text), 0, []
    for each in tokens:
        sequence.accept(each)
        if (kept := sequence.rewind_point(out_of_budget=False, floor=shown)) is not None:
            assert shown <= kept < sequence.length
            return vocabulary.join(tokens[:kept]).decode(), held
        shown = max(shown, sequence.settled_length)
        held.append(len(vocabulary.join(tokens[shown : sequence.length])))
    return None, held


@pytest.mark.parametrize(
    ("head", "unit"),
    [
        ("Dawn came.", SENTENCE),
        ("It was", " very"),
        ("Facts:\n", "- Boats rock on the grey water of the bay all night.\n"),
        ("", STORY + "\n\n"),
        ("北京很大。", "这里有很多古老的建筑。"),
        ("```python\ndef f(x):\n", "    if x:\n        x += 1\n    else:\n        x -= 1\n"),
        ('{"tags": ["rope"', ', "boat"'),
        ('[{"a": 1}', ', {"kind": "dog", "legs": [1, 1, 1, 1]}'),
        ('{"note": "Dawn came.', SENTENCE),
    ],
)
def test_a_reader_sees_at_most_one_needless_copy(any_tokenizer, head, unit):
    kept, _ = stream(any_tokenizer, head + unit * 100)
    assert kept.rstrip('"]} \n') in [(head + unit * copies).rstrip('"]} \n') for copies in (1, 2)]


def test_sentences_in_any_order_are_held_and_cut_between_two(tokenizer):
    text = shuffled([" I like strong black tea.", " I am so very tired today.", " It is very late at night now."], 200)
    kept, held = stream(tokenizer, text)
    assert kept.endswith(".")
    assert held[-1] > 200


@pytest.mark.parametrize(
    "text",
    [
        STORY + " It cost 1,000,000.00... or so, so they say. Ha ha!\n\n---\n\n| a | b |\n|---|---|\n",
        numbered(CLICK, 100),
        json.dumps([{"name": name, "age": len(name)} for name in STORY.split()], indent=4),
        "```python\n" + (ROOT / "harness/looping.py").read_text(),
    ],
    ids=["prose", "near-duplicates", "records", "code"],
)
def test_other_text_is_not_delayed(any_tokenizer, text):
    kept, held = stream(any_tokenizer, text)
    assert (kept, max(held)) == (None, 0)


def test_a_repeat_that_passes_is_held_within_the_bound_and_shown_when_it_ends(tokenizer):
    kept, held = stream(tokenizer, SENTENCE * 100 + " The end.", f"Copy this:{SENTENCE * 100}\n")
    assert kept is None
    assert MOST_HELD <= max(held) < MOST_HELD + len(SENTENCE)
    assert held[-1] == 0


@pytest.mark.parametrize(("head", "unit", "end"), [("Dawn came.", SENTENCE, "."), ('["rope"', ', "boat"', "boat")])
def test_the_cut_is_the_first_clean_one_from_the_floor_on(tokenizer, head, unit, end):
    vocabulary = Vocabulary.of(tokenizer)
    sequence, tokens = start(vocabulary), vocabulary.spell(head + unit * 100)
    while sequence.rewind_point(out_of_budget=False) is None:
        sequence.accept(tokens[sequence.length])
    cuts = [sequence.rewind_point(out_of_budget=False, floor=floor) for floor in range(sequence.length + 1)]
    clean = {kept for kept in cuts if kept is not None}
    assert len(clean) > 3
    assert all(vocabulary.join(tokens[:kept]).decode().endswith(end) for kept in clean)
    assert cuts == [min((kept for kept in clean if kept >= floor), default=None) for floor in range(len(cuts))]
