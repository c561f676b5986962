"""The token that ends a turn is learnt from the template, and is never one that a reply goes on after."""

import pytest

from safedecode._hosts.turn_ends import turn_ends
from safedecode._vocabulary import Vocabulary
from tests.support import load_tokenizer

TURNS = "{% for message in messages %}<|open|>{{ message.role }}\nBODY{% endfor %}"
THOUGHT = "{% if message.reasoning_content %}<|why|>{{ message.reasoning_content }}<|close|>why{% endif %}"


@pytest.mark.parametrize(
    ("body", "names"),
    [
        ("{{ message.content }}<|eot|>\n", [b"<|eot|>"]),
        ("{{ message.content }}\n", [b"<|open|>"]),
        (THOUGHT + "{{ message.content }}<|close|>answer<|eot|>", [b"<|eot|>"]),
    ],
    ids=["an end", "only the next header", "a closer that reasoning has too"],
)
def test_the_end_of_a_turn(body, names):
    own = Vocabulary.of(load_tokenizer("gpt2"))
    controls = [b"<|open|>", b"<|close|>", b"<|why|>", b"<|eot|>"]
    special = frozenset(range(len(own), len(own) + len(controls)))
    vocabulary = Vocabulary(
        own.pieces + controls, special, own.encode, templates={"default": TURNS.replace("BODY", body)}
    )
    assert [vocabulary.piece(token) for token in turn_ends(vocabulary)] == names


def test_a_model_with_no_template_has_none():
    assert turn_ends(Vocabulary.of(load_tokenizer("gpt2"))) == frozenset()
