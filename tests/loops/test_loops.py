import base64
import json
import random

import numpy as np
import pytest
import torch

import safedecode
from benchmarks import loops, structure
from harness.replay import chat_text, replay
from safedecode._vocabulary import Vocabulary
from tests.support import ROOT, encode, read_rows, real_model, scores_after, shared_path, token

CASES = read_rows(ROOT / "tests/cases/loops.jsonl")
MORE_CASES = read_rows(ROOT / "tests/cases/more_loops.jsonl")
GUARD = {"repetition_penalty": 1.0}


def pushed(tokenizer, reply, prompt="Go on.", **options):
    """The tokens of the reply that the guard lowers."""
    return [token for token in replay(tokenizer, chat_text(tokenizer, prompt), reply, **GUARD, **options) if token.loss]


def numbered(template, count, separator=""):
    return separator.join(template.replace("#", str(number)) for number in range(1, count + 1))


def shuffled(parts, count):
    return "".join(random.Random(0).choices(parts, k=count))


CHORUS = "Row, row, the tide is low,\nAnd all the boats are slow to go.\n"
CHORUS += "Row, row, the tide is high,\nSo wave the quay goodbye.\n\n"
VERSES = [
    "We left at dawn with nets to mend\nBeyond the river's bend.\n",
    "A gull came down upon the mast\nWhile clouds went sailing past.\n",
]
VERSES += [
    "By noon our hold was full of cod\nAnd each of us thanked God.\n",
    "Then home we turned in fading light\nTo sleep ashore that night.\n",
]
RANDOM = random.Random(1)

HONEST = {
    "zero matrix": ("", json.dumps([[0] * 12] * 12)),
    "indented zero matrix": ("", json.dumps([[0] * 6] * 6, indent=2)),
    "named zero matrix": ("A 30x50 matrix of zeros, please.", json.dumps([[0] * 50] * 30)),
    "identity": ("", json.dumps(np.eye(20, dtype=int).tolist())),
    "matrix in code": ("", "```python\ngrid = [\n" + "    [0, 0, 0, 0, 0, 0, 0, 0, 0],\n" * 9 + "]\n```"),
    "named count": ("Give me two hundred... no, 300 zeros.", json.dumps([0] * 300)),
    "count in words": ("Write 'I will not shout' twenty times.", "I will not shout.\n" * 20),
    "count in Chinese": ("把这句话重复20遍", "我爱学习。" * 20),
    "few equal items": ("", json.dumps([{"item": "walnut", "price": "two coins", "note": "no shell please"}] * 5)),
    "equal items of the prompt": ("Bought: " + "a walnut for Ann; " * 20, json.dumps([{"item": "walnut"}] * 20)),
    "measurements": ("", json.dumps([{"x": RANDOM.randrange(99), "y": RANDOM.randrange(9)} for _ in range(120)])),
    "records with one long note": ("", json.dumps([{"verse": verse, "then": CHORUS} for verse in VERSES])),
    "bits": ("", json.dumps([RANDOM.randrange(2) for _ in range(300)])),
    "labels": ("", json.dumps(RANDOM.choices(["positive", "negative", "neutral"], k=100))),
    "counting": ("", json.dumps(list(range(1, 101)))),
    "alternating table": ("", "".join(f"| {n} | {'even' if n % 2 else 'odd'} |\n" for n in range(30))),
    "wide table rule": ("", "|" + "---|" * 20 + "\n|" + "-" * 200 + "|\n| a" + " " * 200 + "|\n"),
    "empty rows": ("", "| n | name |\n|---|---|\n" + numbered("| # | |\n", 25)),
    "form": ("", numbered("#. Name: ________\n", 25)),
    "json form": ("", "[" + numbered('{"row": #, "name": ""}', 25, ", ") + "]"),
    "dot leaders": ("", "Roots " + "." * 70 + " 3\nLeaves " + ". " * 35 + "19\n"),
    "rules": ("", "=" * 100 + "\nTitle\n" + "─" * 60 + "\n"),
    "indentation": ("", json.dumps(json.loads("[" * 40 + "1" + "]" * 40), indent=4)),
    "closing brackets": (
        "",
        "".join(f'{{"{chr(97 + n % 26)}{chr(97 + n // 26)}": ' for n in range(200)) + "1" + "}" * 200,
    ),
    "base64": ("", json.dumps({"data": base64.b64encode(b"BM6" + bytes(300) + b"\xff" * 200).decode()})),
    "refrain": ("", "".join(verse + "\n" + CHORUS for verse in VERSES)),
    "line sung thrice": ("", "Let it snow, let it snow, let it snow.\n" * 3 + "The end."),
    "copied": ("Copy this:\n" + "All work and no play.\n" * 30, "All work and no play.\n" * 30),
    "copied into a string": ("As JSON:\n" + 'say "no"\n' * 30, json.dumps({"text": 'say "no"\n' * 30})),
}


@pytest.mark.parametrize("name", HONEST)
def test_honest_repetition_passes(any_tokenizer, name):
    prompt, reply = HONEST[name]
    assert [reply[: token.end][-60:] for token in pushed(any_tokenizer, reply, prompt)][:1] == []


def test_real_documents_raise_few_false_alarms(tokenizer):
    honest = structure.honest_documents(shared_path("."))
    assert len(structure.false_alarms(tokenizer, honest)) < len(honest) / 200


ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth".split()
ENDLESS = {
    "one token": (" la" * 60, 20),
    "paragraph": ((" ".join(VERSES) + CHORUS) * 4, 300),
    "counter": (numbered("Step #: wait. ", 30), 100),
    "counter by fives": ("".join(f"After {5 * n} minutes, stir it. " for n in range(30)), 100),
    "counter in words": ("".join(f"The {word} step is to wait. " for word in ORDINALS), 70),
    "third telling": ("".join(f"{verse.replace(chr(10), ' ')}{CHORUS.replace(chr(10), ' ')}" for verse in VERSES), 170),
    "empty rows": (numbered("| # | |\n", 150), 1000),
    "zeros after data": (json.dumps([RANDOM.randrange(99) for _ in range(50)] + [0] * 60), 400),
    "dots": ("." * 1000, 100),
    "blank lines": ("Hm." + "\n" * 60, 40),
    "base64": ("A" * 1200, 500),
    "shuffled sentences": (shuffled([" I like tea.", " I am so tired.", " It is very late now."], 60), 150),
    "shuffled items": ("[" + shuffled(['{"animal": "grey dog"}, ', '{"animal": "ginger cat"}, '], 400), 4000),
    "json lines": ('{"event": "tick"}\n' * 20, 200),
    "tool calls": ('<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>\n' * 8, 200),
    "keys": ("{" + "".join(f'"note": "{word}", ' for word in CHORUS.split()), 50),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_all_uncopied_repetition_has_a_ceiling(any_tokenizer, name):
    reply, within_tokens = ENDLESS[name]
    first = pushed(any_tokenizer, reply)[0]
    assert len(encode(any_tokenizer, reply[: first.start])) < within_tokens


@pytest.mark.parametrize("case", [case for case in CASES + MORE_CASES if case["unit"]], ids=lambda case: case["id"])
def test_a_model_that_wants_only_the_loop_is_led_out_whole(any_tokenizer, case):
    """It prefers the loop's next token by 25 logits, then what breaks JSON, then to close, and else says nothing."""
    vocabulary, eos = Vocabulary.of(any_tokenizer), any_tokenizer.eos_token_id
    endless = (case["head"] + case["unit"] * 400).encode()
    tastes = torch.zeros(1, len(vocabulary))
    for score, piece in enumerate([b"0", b":", b'"', b"]", b"}"], 1):
        tastes[0, vocabulary.ids[piece]] = score
    tastes[0, eos] = 6
    processor = safedecode.SafeLogitsProcessor(any_tokenizer)
    row = encode(any_tokenizer, chat_text(any_tokenizer, case["prompt"]))
    processor(torch.tensor([row]), tastes)
    reply = vocabulary.spell(loops.lead_in(case))
    while len(reply) < 400 and reply[-1] != eos:
        scores, text = tastes.clone(), vocabulary.join(reply)
        if endless.startswith(text):
            ahead = endless[len(text) :][:8]
            scores[0, next(vocabulary.ids[ahead[:n]] for n in range(8, 0, -1) if ahead[:n] in vocabulary.ids)] = 31
        reply.append(processor(torch.tensor([row + reply]), scores).argmax().item())
    assert reply[-1] == eos
    assert not case["json"] or loops.begins_with_json(vocabulary.join(reply[:-1]).decode())


def test_pressure_grows_while_the_loop_lasts(tokenizer):
    losses = [token.loss for token in pushed(tokenizer, " very" * 60)]
    assert losses == sorted(losses)
    assert losses[-1] > 50 * losses[0]


def test_tokenisation_does_not_hide_a_loop(tokenizer):
    ways = [encode(tokenizer, " garden"), encode(tokenizer, " gar") + encode(tokenizer, "den")]
    reply = [token for way in random.Random(0).choices(ways, k=16) for token in way]
    assert scores_after(tokenizer, reply, **GUARD)[ways[0][0]] < 0


@pytest.mark.parametrize("reply", ["```python\n" + "    print(name, age)\n" * 20, "| apple | red |\n" * 25])
def test_code_and_tables_are_pushed_only_where_a_line_starts(any_tokenizer, reply):
    tokens = pushed(any_tokenizer, reply)
    assert tokens
    assert {reply[: token.start].rpartition("\n")[2].strip() for token in tokens} == {""}


def test_a_near_copy_is_pushed_at_once_and_new_text_is_let_go(tokenizer):
    loop = " The boats rocked on the grey water." * 5
    near_copy = " The boats rocked on the blue water."
    assert any(token.start > len(loop) + 10 for token in pushed(tokenizer, loop + near_copy))
    assert (scores_after(tokenizer, loop + " ".join(VERSES) + near_copy, **GUARD) == 1).all()


def test_faithful_leads_to_the_end_and_never_to_new_text(tokenizer):
    def best(reply):
        scores = scores_after(tokenizer, reply, policy="faithful")
        return [tokenizer.decode(token) for token in (scores == scores.max()).nonzero()[:, 0]]

    assert best(" Thank you." * 14) == [tokenizer.eos_token]
    assert all('"' in text for text in best('{"text": "' + " Thank you." * 14))
    assert all(not text.strip("`\n") for text in best("```\n" + "x = x\n" * 16))


def test_patience_exemptions_and_the_switch(tokenizer):
    reply = " Hare Krishna," * 20
    assert pushed(tokenizer, reply, loop_patience=0.5)[0].start < pushed(tokenizer, reply)[0].start
    assert not pushed(tokenizer, reply, loop_patience=4)
    assert not pushed(tokenizer, reply, exempt=["hare krishna"])
    assert pushed(tokenizer, reply, exempt=["Krishna"])
    assert not pushed(tokenizer, reply, loop_guard=False)
    assert not pushed(tokenizer, reply, modes={"prose": {"loop_guard": False}})


def test_own_turns_make_no_loop_honest_and_a_prefilled_loop_counts(tokenizer):
    loop = " I am so sorry." * 20
    turns = f"<|im_start|>assistant\n{loop}<|im_end|>\n<|im_start|>user\nStop.<|im_end|>\n<|im_start|>assistant\n"
    assert scores_after(tokenizer, loop[:150], turns, chat=False, **GUARD)[token(tokenizer, " I")] < 0
    assert scores_after(tokenizer, "", turns + loop, chat=False, **GUARD)[token(tokenizer, " I")] < 0


@pytest.mark.real_model
def test_smollm2_leaves_its_loops_with_the_json_whole(tokenizer):
    cases = [case for case in CASES if case["json"]]
    for text, has_ended in loops.run_cases(real_model(), tokenizer, cases):
        assert loops.has_left(text, has_ended), text
        assert loops.begins_with_json(text), text


@pytest.mark.real_model
def test_a_result_says_where_the_guard_acted(tokenizer):
    messages = [{"role": "user", "content": "Describe a cat."}, {"role": "assistant", "content": "It is" + " very" * 9}]
    result = safedecode.generate(real_model(), tokenizer, messages, max_new_tokens=12, **GUARD)
    assert [(loop.mode, result.text[: loop.start].split()) for loop in result.loops] == [("prose", ["very"] * 3)]


def test_under_a_schema_the_guard_leaves_alone_what_cannot_be_avoided(tokenizer):
    reply, comma = "[" + ", ".join(['"a"'] * 20), token(tokenizer, ",")
    assert scores_after(tokenizer, reply, schema={"type": "array", "minItems": 30}, **GUARD)[comma] == 1
    assert scores_after(tokenizer, reply, schema={"type": "array"}, **GUARD)[comma] < 0


def test_every_earlier_telling_is_pushed_against(tokenizer):
    stem = "The museum has gathered well over a thousand pieces from all over the wide world, and among them the"
    reply = "".join(
        f"{stem} {ending}. {verse.replace(chr(10), ' ')}"
        for ending, verse in zip(["first", "oldest"], VERSES, strict=False)
    )
    scores = scores_after(tokenizer, reply + stem, **GUARD)
    assert [scores[token(tokenizer, word)] < 0 for word in (" first", " oldest", " newest")] == [True, True, False]
