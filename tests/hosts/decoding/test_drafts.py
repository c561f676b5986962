"""Drafts save passes where they can, cost nothing where they cannot, and never change a reply."""

import json
from dataclasses import replace

import pytest
from pydantic import BaseModel

import safedecode
from safedecode._hosts.decoding.costs import PassCosts
from tests.hosts.decoding.scripted import ScriptedModel
from tests.support import encode

CODE = "".join(
    f"def {name}(items):\n    return sorted(items, key=lambda item: item.{name}_{at})\n\n"
    for at, name in enumerate(["oldest", "tallest", "nearest"])
)
PROSE = (
    "Lisbon lies on seven hills above a wide river. Trams climb its narrow streets, past tiled houses and small cafes. "
    "In the evening the light turns gold, and the music of the old quarters drifts down to the water. In the morning "
    "the markets open, and the smell of the sea comes up the hills."
)
PEOPLE = [{"full_name": "Ana Kowalczyk", "home_city": "Thessaloniki"}, {"full_name": "Rui Okafor", "home_city": "Oslo"}]
COSTS = {"flat": lambda size: 1.0, "steep": lambda size: 1 + 0.9 * (size - 1)}


class Person(BaseModel):
    full_name: str
    home_city: str


CASES = {
    "extraction": (
        "Ana Kowalczyk lives in Thessaloniki, and Rui Okafor in Oslo.",
        json.dumps(PEOPLE, indent=2),
        {"schema": list[Person]},
    ),
    "edit": (f"Rename tallest:\n\n{CODE}", CODE.replace("def tallest", "def highest"), {}),
    "escaped copy": (f"Save this:\n\n{CODE}", json.dumps({"text": CODE}), {"schema": dict[str, str]}),
}


def answer(tokenizer, prompt, reply, costs="flat", **options):
    model = ScriptedModel(tokenizer, reply, cost_of=COSTS[costs])
    result = safedecode.generate(model, tokenizer, prompt, logprobs=True, **options)
    assert result.text == reply
    return result, model


@pytest.mark.parametrize("kind", CASES)
def test_structured_text_takes_few_passes_and_stays_the_same(tokenizer, kind):
    prompt, reply, options = CASES[kind]
    drafted, model = answer(tokenizer, prompt, reply, **options)
    plain, plain_model = answer(tokenizer, prompt, reply, drafts=False, **options)
    assert drafted == plain
    assert len(plain_model.passes) == len(plain.token_ids) + 1
    assert len(plain_model.passes) >= 4.5 * len(model.passes)


def test_prose_loses_next_to_nothing_where_drafts_are_dear(tokenizer):
    _, model = answer(tokenizer, "Describe Lisbon.", PROSE, "steep")
    _, plain = answer(tokenizer, "Describe Lisbon.", PROSE, "steep", drafts=False)
    assert model.cost <= 1.03 * plain.cost


def test_a_draft_stops_at_the_budget_and_at_a_stop_text(tokenizer):
    prompt, reply, _ = CASES["edit"]
    model = ScriptedModel(tokenizer, reply)
    assert safedecode.generate(model, tokenizer, prompt, max_new_tokens=15).token_ids == encode(tokenizer, reply)[:15]
    assert safedecode.generate(model, tokenizer, prompt, stop="lambda").text == reply.partition("lambda")[0]


def test_a_stream_is_the_whole_reply(tokenizer):
    prompt, reply, options = CASES["extraction"]
    whole, model = answer(tokenizer, prompt, reply, **options)
    events = list(safedecode.stream(model, tokenizer, prompt, **options))
    assert "".join(event.text for event in events) == reply
    assert events[-1].result == replace(whole, logprobs=None, confidence=None)


def timed(seconds_by_size):
    costs = PassCosts()
    costs.note_pass(30, 99.0)  # the first pass warms up
    for size, seconds in seconds_by_size.items():
        costs.note_pass(size, seconds)
    return costs


@pytest.mark.parametrize(
    ("seconds", "lengths"),
    [
        ({1: 1, 2: 1, 3: 1, 4: 1, 5: 1}, [3, 1]),
        ({1: 1, 2: 2, 3: 3, 4: 4, 5: 5}, [0, 0]),
        ({1: 1, 2: 1.3, 3: 1.6, 4: 1.9, 5: 2.2}, [2, 1]),
        ({1: 1, 2: 2, 3: 2, 4: 2, 5: 3}, [2, 1]),
    ],
    ids=["flat", "proportional", "a slope", "a step"],
)
def test_the_lengths_follow_the_measured_costs(seconds, lengths):
    assert timed(seconds).draft_lengths(1, [[0.9, 0.8, 0.1], [0.5]]) == lengths


def test_a_machine_that_slows_down_as_a_whole_changes_no_length():
    costs = timed({1: 1, 2: 1.3, 3: 1.6})
    for _ in range(30):
        costs.note_pass(1, 3.0)
    assert costs.draft_lengths(1, [[0.5, 0.2]]) == [1]
