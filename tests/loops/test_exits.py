"""How a loop is rewound, and how the model is led out of it."""

import collections
import json
import pickle
import random

import numpy as np
import pytest

from harness.guarding import Guarded, loss_to
from harness.loop_cases import STORY, answers_to, call, lists_of, numbered, shuffled
from safedecode._base.adjustment import Adjustment
from safedecode._loops import find_loops
from safedecode._vocabulary import Vocabulary
from tests.loops.support import CLICK, SENTENCE, start
from tests.support import ROOT, encode, read_rows, token

CASES = [*read_rows(ROOT / "tests/cases/loops.jsonl"), *read_rows(ROOT / "tests/cases/more_loops.jsonl")]


def after(tokenizer, text, prompt="Go on.", **options):
    guarded = Guarded(tokenizer, prompt, **options)
    for each in guarded.vocabulary.spell(text):
        guarded.accept(each)
    return guarded


def rewound(tokenizer, text, prompt="Go on.", **options):
    """As a host does it, with a budget of the text's length: the text that is kept, and the guard that goes on."""
    first, second = Guarded(tokenizer, prompt, **options), Guarded(tokenizer, prompt, **options)
    tokens, join = first.vocabulary.spell(text), first.vocabulary.join
    for length, each in enumerate(tokens, 1):
        first.accept(each)
        if (kept := first.guard.rewind_point(first.reader, out_of_budget=length == len(tokens))) is not None:
            for each in tokens[:kept]:
                second.accept(each)
            second.guard.resume(join(tokens[kept:length]), second.reader)
            return join(tokens[:kept]).decode(), second
    return None, None


def least_lowered(guarded):
    """The pieces that lose least."""
    adjustment = guarded.adjustment()
    losses = np.full(len(guarded.vocabulary), adjustment.loop_penalty.rest)
    losses[adjustment.loop_penalty.tokens] = adjustment.loop_penalty.amounts
    if adjustment.guard_mask is not None:
        losses[~adjustment.guard_mask] = np.inf
    return {guarded.vocabulary.piece(each).decode(errors="replace") for each in np.flatnonzero(losses == losses.min())}


LINE = "- Boats rock on the grey water of the bay all night.\n"
TIP = "#. Keep the room dark and cool at night, always.\n"
BLOCK = "    if x:\n        x += 1\n    else:\n        x -= 1\n"
FENCE = "Run this:\n\n```sh\nmake all\nmake test\n```\n\n"
CUE = "#\n00:00:#,000 --> 00:00:#,500\nThank you all for watching.\n\n"
CUTS = {
    "sentence": ("Dawn came." + SENTENCE, SENTENCE * 20),
    "word": ("It was very", " very" * 60),
    "lines": ("Facts:\n" + LINE, LINE * 20),
    "paragraph": (STORY + "\n\n", (STORY + "\n\n") * 3),
    "counter": ("1. Sleep early.\n" + numbered(TIP, 1, first=2), numbered(TIP, 60, first=3)),
    "chinese": ("北京很大。这里有很多古老的建筑。", "这里有很多古老的建筑。" * 20),
    "emoji": ("Hi 🦩", "🦩" * 400),
    "block": ("```python\ndef f(x):\n" + BLOCK, BLOCK * 20),
    "fences": (FENCE, FENCE * 20),
    "tool calls": (call("add", to="Ann") + call("add", to="Bob"), call("add", to="Bob") * 40),
    "transcript": (numbered(CUE, 1, first=10), numbered(CUE, 80, first=11)),
}


@pytest.mark.parametrize("name", CUTS)
def test_text_is_cut_before_its_first_redundant_copy(any_tokenizer, name):
    needed, redundant = CUTS[name]
    kept, guarded = rewound(any_tokenizer, needed + redundant)
    assert kept.rstrip() == needed.rstrip()
    rest = guarded.vocabulary.spell((needed + redundant)[len(kept) :][:40])
    assert next(guarded.lowered(rest)) < 2
    assert guarded.guard.forced == ()


def test_no_new_clause_is_ever_rewound(tokenizer):
    parts = [" I like tea.", " I am so tired.", " It is very late now."]
    text = shuffled(parts, 30) + " My code is 4711." + shuffled(parts, 300)
    assert "4711" in rewound(tokenizer, text)[0]


def test_a_list_that_runs_over_keeps_what_the_prompt_accounts_for(tokenizer):
    kept, _ = rewound(tokenizer, json.dumps(["positive"] * 300), lists_of(60)["numbered"])
    assert 60 <= kept.count("positive") < 65


DOCUMENTS = {
    "strings": ('{"a": {"b/c": ["rope", "boat"', ', "boat"' * 99, "/a/b~1c"),
    "numbers": ("[7, 4, 5", ", 4, 5" * 200, ""),
    "objects": ('{"n": 1, "rows": [{"x": [1, 2], "y": "a."}', ', {"x": [1, 2], "y": "a."}' * 40, "/rows"),
    "indented": ('[\n  {\n    "kind": "dog"\n  }', ',\n  {\n    "kind": "dog"\n  }' * 40, ""),
    "keys": ('[{"a": 1, "kind": 3', ', "kind": 3' * 99, "/0"),
    "counter": ('{"plan": [{"day": 1, "do": "rest"}', numbered(', {"day": #, "do": "rest"}', 300, first=2), "/plan"),
    "text": ('{"items": [1, {"note": "Dawn came.' + SENTENCE, SENTENCE * 20, "/items/1/note"),
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_cut_in_a_document_names_its_value_and_leads_to_its_end(any_tokenizer, name):
    needed, redundant, pointer = DOCUMENTS[name]
    kept, guarded = rewound(any_tokenizer, needed + redundant, loop_exit="close")
    assert needed.startswith(kept)
    assert not needed[len(kept) :].strip('."}]\n ')
    assert guarded.guard.forced == (pointer,)
    assert not any(char.isalnum() for piece in least_lowered(guarded) for char in piece)


@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_push_in_place_names_the_same_value(tokenizer, name):
    needed, redundant, pointer = DOCUMENTS[name]
    assert after(tokenizer, needed + redundant).guard.forced == (pointer,)


def test_the_budget_makes_sure_of_a_loop_but_not_of_a_list(tokenizer):
    text = "Dawn came." + SENTENCE * 3 + " The boats"
    assert after(tokenizer, text).guard.loops == 0
    assert rewound(tokenizer, text)[0] == "Dawn came." + SENTENCE
    assert rewound(tokenizer, text + " sank")[0] is None
    for reply in answers_to(60).values():
        assert rewound(tokenizer, reply[: len(reply) * 2 // 3], lists_of(60)["numbered"])[0] is None
    assert rewound(tokenizer, numbered("Week #: rest\n", 99), "Plan 104 weeks.")[0] is None


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_a_model_that_wants_only_the_loop_is_led_out_whole(any_tokenizer, case):
    """It prefers the loop's next token by 25 logits, then to end, then what closes or breaks JSON."""
    guarded, eos = Guarded(any_tokenizer, case["prompt"]), any_tokenizer.eos_token_id
    ids, endless = guarded.vocabulary.ids, (case["head"] + case["unit"] * 2000).encode()
    tastes = {ids[piece]: score for score, piece in enumerate([b"0", b":", b'"', b"]", b"}"], 1)} | {eos: 6}
    text = b""
    for _ in range(1500):
        scores = dict(tastes)
        if endless.startswith(text):
            ahead = endless[len(text) :][:8]
            scores[next(ids[ahead[:size]] for size in range(8, 0, -1) if ahead[:size] in ids)] = 31
        _, best = max((score - guarded.loss(each), each) for each, score in scores.items())
        if best == eos:
            break
        guarded.accept(best)
        text += guarded.vocabulary.piece(best)
    assert best == eos
    assert not case["json"] or json.loads(text)


def leaves_in_time(tokenizer, head, units):
    """Whether a model that swaps its unit for the next when pushed ends, or closes its fence, within 130 tokens."""
    guarded, units, wanted, pushed = after(tokenizer, head), collections.deque(units), [], b""
    spell, count = guarded.vocabulary.spell, 0
    endings = {spell(each)[0]: 3 for each in ("```", "`", "\n")} | {tokenizer.eos_token_id: 4}
    for _ in range(1500):
        wanted, other = wanted or spell(units[0]), spell(units[1])
        tastes = endings | {other[0]: 25, wanted[0]: 31}
        best = max(tastes, key=lambda each: tastes[each] - guarded.loss(each))
        if best != wanted[0]:
            units.rotate(-1)
            wanted = other if best == other[0] else []
        if guarded.guard.loops:
            pushed, count = pushed + guarded.vocabulary.piece(best), count + 1
        if best == tokenizer.eos_token_id or b"```" in pushed:
            return 0 < count <= 130
        guarded.accept(best)
        wanted = wanted[1:]
    return False


@pytest.mark.parametrize(
    ("head", "units"),
    [
        ("Go team", [" !", " >!", " ~*", " <-"]),
        ("Hm", ["?.", "+=", "#%"]),
        ("你好", ["！～", "。…", "☆★"]),
        ("```python\n", ["x = load()\nsave(x)\n", "y = load()\nsave(y)\n"]),
        ("```js\n", ["check(form);\nsend(form);\n", "send(form);\ncheck(form);\n"]),
    ],
)
def test_a_model_that_swaps_one_loop_for_another_is_led_out_within_130_tokens(any_tokenizer, head, units):
    assert leaves_in_time(any_tokenizer, head, units)


@pytest.mark.parametrize(
    ("head", "unit"), [("", CLICK), ("<think>\n", "Case #: no.\n"), ('{"steps": [', '{"step": #, "do": "wait"}, ')]
)
def test_a_host_that_cannot_rewind_acts_while_there_is_room_to_finish(tokenizer, head, unit):
    vocabulary = Vocabulary.of(tokenizer)
    tokens = vocabulary.spell(head + numbered(unit, 400))[:1800]

    def pushes(**task):
        sequence = start(vocabulary, **task)
        return [at for at, each in enumerate(tokens) if sequence.accept(each) or sequence.is_pushed], sequence

    assert len(tokens) - 128 <= pushes(budget=len(tokens))[0][0] < len(tokens) - 96
    assert pushes()[0] == pushes(budget=2 * len(tokens))[0] == []
    pushed, waiting = pushes(budget=len(tokens), rewinds=True)
    assert pushed == []
    assert waiting.rewind_point(out_of_budget=True) < 20


def test_near_the_budget_reasoning_is_ended_and_a_chorus_is_left_alone(tokenizer):
    text = "<think>\n" + numbered("Case #: no luck here.\n", 60)
    guarded = Guarded(tokenizer, deadline=len(encode(tokenizer, text)) + 60)
    next(guarded.lowered(encode(tokenizer, text)))
    assert all("</think>".startswith(piece.lstrip()) for piece in least_lowered(guarded))
    song = encode(tokenizer, STORY + SENTENCE * 4)
    assert list(Guarded(tokenizer, deadline=len(song) + 1).lowered(song)) == []


def test_working_with_new_numbers_is_rewound_far_enough_to_finish(tokenizer):
    rng = random.Random(0)
    text = "".join(f"Try {rng.randrange(99)} and {rng.randrange(99)}. That does not work either.\n" for _ in range(90))
    kept, _ = rewound(tokenizer, text)
    assert kept.endswith("\n")
    assert len(kept) / len(text) == pytest.approx(0.5, abs=0.1)


def test_the_push_grows_while_the_loop_lasts(tokenizer):
    losses = [after(tokenizer, " very" * count).loss(token(tokenizer, " very")) for count in (30, 65, 75, 95)]
    assert 0 == losses[0] < losses[1] < losses[2] < losses[3] / 4


@pytest.mark.parametrize(
    "unit",
    [
        "    if x:\n        y()\n    else:\n        z()\n",
        "    if x:  # why\n\n        y()\n",
        "  if (x) {\n    y();\n  } else {\n    z();\n  }\n",
        "if x; then\n  y\nfi\n",
    ],
)
def test_code_is_pushed_only_where_a_whole_statement_begins(any_tokenizer, unit):
    guarded = Guarded(any_tokenizer)
    tokens = guarded.vocabulary.spell("```code\n" + unit * 60)
    before = [guarded.vocabulary.join(tokens[:index]).decode() for index in guarded.lowered(tokens)]
    assert before
    assert all(text.rstrip().endswith(unit.strip()) for text in before)


def test_after_a_loop_an_echo_is_pushed_against_every_earlier_occurrence(tokenizer):
    stem = " The museum has pieces from all over the world, and among them the"
    text = f"{stem} first. {STORY[:60]}{stem} oldest. {STORY[60:120]}{stem}"
    assert after(tokenizer, text).guard.loops == 0
    _, guarded = rewound(tokenizer, SENTENCE * 20)
    list(guarded.lowered(encode(tokenizer, text)))
    assert [guarded.loss(token(tokenizer, word)) > 0 for word in (" first", " oldest", " newest")] == [
        True,
        True,
        False,
    ]


def test_an_echo_is_known_across_signs_and_case(tokenizer):
    _, guarded = rewound(tokenizer, "It was calm." + SENTENCE * 9)
    for each in guarded.vocabulary.spell(' Ann looked up, and Bo waved. "Then Ann looked up."\n\n"'):
        guarded.accept(each)
    assert guarded.loss(token(tokenizer, "And")) > 0 == guarded.loss(token(tokenizer, "But"))


def test_an_echo_leaves_a_name_alone(tokenizer):
    _, guarded = rewound(tokenizer, "It was calm." + SENTENCE * 9)
    for each in guarded.vocabulary.spell(" Lyon is located in France. Metz is located in a valley. Pau is located in"):
        guarded.accept(each)
    assert guarded.loss(token(tokenizer, " a")) > 0 == guarded.loss(token(tokenizer, " France"))


def test_a_numbered_line_that_runs_to_the_budget_is_rewound_unless_it_is_data_or_asked_for(tokenizer):
    lines = numbered("Step #: Plan for the Future\n\n", 70)
    assert rewound(tokenizer, lines)[0].rstrip() == "Step 1: Plan for the Future"
    assert rewound(tokenizer, lines, "Give me 100 steps.") == (None, None)
    assert rewound(tokenizer, "[" + numbered('{"step": #, "do": "Plan ahead"}, ', 70)) == (None, None)


TEMPLATE = "It is not a system that is based on {}. "
FILLINGS = ["merit", "money", "talent", "family", "luck"]


def filled(template=TEMPLATE, fillings=FILLINGS):
    return "".join(map(template.format, fillings)) + template.partition(" {}")[0]


@pytest.mark.parametrize(
    ("text", "sequel"),
    [
        (filled(TEMPLATE.replace("on", "on the") + "\n\n").removesuffix(" the"), " the"),
        (filled("Ich habe es schon oft bei meinen {} erlebt. ").removesuffix(" meinen"), " me"),
    ],
)
def test_a_sentence_template_makes_the_guard_strict_and_is_not_rewound(tokenizer, text, sequel):
    assert after(tokenizer, text).loss(token(tokenizer, sequel)) > 0
    assert rewound(tokenizer, text) == (None, None)


@pytest.mark.parametrize(
    ("text", "prompt", "options"),
    [
        (filled(fillings=FILLINGS[:3]), "Go on.", {}),
        (filled("- " + TEMPLATE + "\n"), "Go on.", {}),
        ("<think>" + filled(), "Go on.", {}),
        (filled(), "Write 10 sentences of one pattern.", {}),
        (filled(), "Give a verdict for each basis.", {}),
        (filled(), "Is it based on merit, money, talent, family or luck?", {}),
        (filled(), "Go on.", {"loop_patience": 2}),
        (filled(), "Go on.", {"loop_exit": "close"}),
        (filled(), "Go on.", {"exempt": ["not a system"]}),
    ],
)
def test_a_sentence_template_passes_where_it_may_be_meant(tokenizer, text, prompt, options):
    assert after(tokenizer, filled()).guard.loops
    assert not after(tokenizer, text, prompt, **options).guard.loops


def test_an_echo_of_a_few_words_is_pushed_the_harder_the_more_there_are(tokenizer):
    _, guarded = rewound(tokenizer, SENTENCE * 20)
    losses = []
    for sentence in [" Gulls cry loudly."] * 3:
        list(guarded.lowered(encode(tokenizer, sentence)))
        losses.append(guarded.loss(encode(tokenizer, sentence)[0]))
    assert 0 == losses[0] < losses[1] < losses[2]


def test_close_leads_to_the_end_of_the_reply_or_the_fence(any_tokenizer):
    assert least_lowered(rewound(any_tokenizer, " Thank you." * 30, loop_exit="close")[1]) == {any_tokenizer.eos_token}
    assert least_lowered(rewound(any_tokenizer, "So:\n```\n" + "x = x\n" * 99, loop_exit="close")[1]) <= {
        "`",
        "``",
        "```",
    }


def test_a_loop_in_reasoning_that_comes_back_ends_the_reasoning(tokenizer):
    _, guarded = rewound(tokenizer, "<think>\nHm." + SENTENCE * 20)
    assert len(least_lowered(guarded)) > 1000
    list(guarded.lowered(encode(tokenizer, " Let me see." + " Wait, I should check the tide tables again." * 4)))
    for _ in range(8):
        if guarded.reader.part == "reasoning":
            guarded.accept(guarded.vocabulary.ids[max(least_lowered(guarded), key=len).encode()])
    assert guarded.reader.part != "reasoning"
    assert list(guarded.lowered(encode(tokenizer, SENTENCE * 2))) == []


@pytest.mark.parametrize(("text", "only"), [("[" + '"a", ' * 199 + '"a"', ","), ("[" + "4, " * 199 + "4", ",0.")])
def test_the_only_way_on_is_never_pushed(tokenizer, text, only):
    guarded, adjustment = after(tokenizer, text), Adjustment()
    comma = token(tokenizer, ",")
    assert guarded.loss(comma) > 0
    adjustment.schema_mask = np.zeros(len(guarded.vocabulary), bool)
    adjustment.schema_mask[[guarded.vocabulary.ids[char.encode()] for char in only + " "]] = True
    guarded.guard.push(adjustment, guarded.reader, guarded.eos_ids)
    assert loss_to(adjustment.loop_penalty, comma) == 0


def test_a_fork_goes_its_own_way_and_does_not_grow_with_the_reply(tokenizer):
    guarded = after(tokenizer, SENTENCE * 2)
    twin, reader = guarded.guard.fork(), guarded.reader.fork()
    list(guarded.lowered(encode(tokenizer, SENTENCE * 9)))
    twin.accept(STORY.encode(), reader)
    assert (guarded.guard.loops, twin.loops) == (1, 0)
    sizes, word = [], token(tokenizer, " la")
    for _ in range(2):
        for _ in range(10_000):
            guarded.accept(word)
        sizes.append(len(pickle.dumps((guarded.guard._sizes, guarded.guard._detector.meter))))
    assert sizes[1] < sizes[0] + 1000


@pytest.mark.parametrize("seed", range(12))
def test_any_text_gets_spans_in_order_and_a_cut_between_characters(tokenizer, seed):
    rng = random.Random(seed)
    parts = [*'{}[]",:\\\n\t 17', "```", "<think>", "</think>", "🦩", "海。", " да", " Boats rock.", '"a": ', "else:\n"]
    text = "".join("".join(rng.choices(parts, k=rng.randint(1, 6))) * rng.choice([1, 3, 150]) for _ in range(8))
    borders = [border for span in find_loops(text) for border in (span.start, span.end)]
    assert borders == sorted(borders)
    kept, guarded = rewound(tokenizer, text)
    assert bool(borders) <= (kept is not None)
    if guarded:
        assert text.startswith(kept)
        assert list(guarded.lowered(guarded.vocabulary.spell(text[len(kept) :][:600])))
