"""The engine's habits, replayed and made up. engine/ has the real thing."""

import gc

import numpy as np
import pytest
import torch

from harness.vllm_engine import Engine, Params, StructuredOutputs, batch_of, plain_step
from safedecode._base.adjustment import Penalty
from safedecode._hosts.vllm import histories
from tests.hosts.vllm.samples import PROSE
from tests.hosts.vllm.steps import HABITS, habits, read_recording, row_histories, transformers_scores
from tests.support import STRONG


@pytest.fixture(params=["read in apply", "read ahead"])
def run(request):
    def run_step(engine, scores, step):
        context = engine.context(step)
        if request.param == "read ahead":
            engine.host.read_ahead(batch_of(context))
        return engine.host.apply(scores.clone(), context)

    return run_step


@pytest.fixture
def downloads(monkeypatch):
    """The size of each transfer from the device."""
    sizes, download = [], histories.download
    monkeypatch.setattr(histories, "download", lambda values: (sizes.append(len(values)), download(values))[1])
    return sizes


def test_recorded_steps_of_the_real_engine_give_the_transformers_hosts_scores(tokenizer, run):
    cases, *steps = read_recording()
    assert habits(steps) == HABITS
    engine, occupants, adjusted = Engine(tokenizer, max_length=96), {}, set()
    for step in steps:
        for slot, case in step["added"]:
            occupants[slot] = case
            assert engine.add(slot, Params(**cases[case]["params"])) == (case != "stock")
        before = torch.randn(len(step["rows"]), len(tokenizer))
        after = run(engine, before, step)
        for row, history in enumerate(row_histories(step)):
            wanted = before[row]
            if history and (options := cases[occupants[history[0]]]["options"]) is not None:
                wanted = transformers_scores(tokenizer, options, *history[1:], before[row])
            assert torch.equal(after[row], wanted)
            adjusted |= set() if torch.equal(after[row], before[row]) else {occupants[history[0]]}
    assert adjusted >= {"native", "options"}


@pytest.mark.parametrize(
    "reply",
    [
        PROSE,
        'Here:\n```json\n{"garden": "roses", "list": ["roses", "',
        "It is so. " + "We like the garden. " * 40,
        '{"a": "' + "ha " * 200,
    ],
    ids=["prose", "fence", "loop", "loop in a string"],
)
def test_steps_that_skip_ahead_with_drafts_and_loose_bounds_equal_the_transformers_host(tokenizer, run, reply):
    prompt, reply = (tokenizer.encode(text, add_special_tokens=False) for text in ("Describe it.\n", reply))
    engine, scores = Engine(tokenizer), torch.randn(4, len(tokenizer) + 7)
    engine.add(2, Params(**STRONG, extra_args={"on_loop": "close"}))
    for length in (1, 2, 5, len(reply) // 2, len(reply) - 2):
        step = plain_step([(2, prompt, reply[:length])])
        step["requests"][0][3] += 9
        position = step["rows"][0][2]
        step["rows"] += [
            [2, 1 + at, position + 1 + at, fed] for at, fed in enumerate([*reply[length : length + 2], -1])
        ]
        after = run(engine, scores, step)
        for row in range(3):
            assert torch.equal(
                after[row], transformers_scores(tokenizer, STRONG, prompt, reply[: length + row], scores[row])
            )
        assert torch.equal(after[3], scores[3])


def test_replies_that_share_a_prompt_share_nothing_else(tokenizer, prompt, scores, expected):
    engine, replies = Engine(tokenizer), [PROSE, "Apples and apples and", PROSE]
    for slot, options in enumerate([STRONG, STRONG, {"presence_penalty": 2}]):
        engine.add(slot, Params(**options))
    after = engine.apply(
        scores.expand(3, -1), *((slot, prompt, tokenizer.encode(text)) for slot, text in enumerate(replies))
    )
    assert torch.equal(
        after, torch.stack([expected(**STRONG), expected(replies[1], **STRONG), expected(presence_penalty=2)])
    )


def test_a_step_reads_the_device_once_however_long_the_replies(tokenizer, prompt, scores, monkeypatch, log):
    engine, reply, reads = Engine(tokenizer), tokenizer.encode(PROSE * 20), []
    for slot in range(4):
        engine.add(slot, Params())
    engine.apply(scores.expand(4, -1), *((slot, prompt, reply[:-1]) for slot in range(4)))
    for name in ("tolist", "item", "numpy", "__bool__", "__int__", "__index__"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor, name, lambda tensor, read=read: (reads.append(tensor.numel()), read(tensor))[1]
        )
    # Scores on this device have no values, so any read of them would fail, and be logged.
    engine.apply(scores.expand(4, -1).to("meta"), *((slot, prompt, reply) for slot in range(4)))
    assert reads == [4 * 3]
    assert not log.text


def test_memory_does_not_grow_with_the_requests_served(tokenizer, prompt, scores):
    engine, reply = Engine(tokenizer), tokenizer.encode('{"a": "b')

    def objects_after(numbers):
        for number in numbers:
            schema = {"properties": {f"key{number}": {"enum": [number]}}}
            options = {"exempt": [f"word{number}"], "presence_penalty": number / 1000}
            engine.add(number % 4, Params(structured_outputs=StructuredOutputs(schema), extra_args=options))
            engine.apply(scores, (number % 4, prompt, reply))
        gc.collect()
        return len(gc.get_objects())

    full = objects_after(range(80))
    assert objects_after(range(80, 140)) - full < 60


def test_after_reading_ahead_apply_does_not_read_even_in_parts(tokenizer, prompt, scores, expected, downloads):
    engine, replies = Engine(tokenizer), {3: PROSE, 0: "Apples and apples and", 2: "Pears, pears,"}
    for slot in replies:
        engine.add(slot, Params(**STRONG))
    rows = [(slot, prompt, tokenizer.encode(text)) for slot, text in replies.items()]
    engine.host.read_ahead(batch_of(engine.context(plain_step(rows))))
    after = torch.cat([engine.apply(scores, rows[0]), engine.apply(scores.expand(2, -1), *rows[1:])])
    assert torch.equal(after, torch.stack([expected(text, **STRONG) for text in replies.values()]))
    assert len(downloads) == 1


@pytest.mark.parametrize("mishap", ["not shown", "new occupant", "other rows", "unreadable"])
def test_apply_reads_for_itself_when_what_was_read_ahead_does_not_fit(tokenizer, prompt, scores, expected, mishap):
    engine, reply = Engine(tokenizer), tokenizer.encode(PROSE)
    engine.add(0, Params(**STRONG))
    step = plain_step([(0, prompt, reply[:-4])])
    if mishap == "other rows":
        step["rows"].append([0, 1, len(prompt) + len(reply) - 4, reply[-4]])
    batch = batch_of(engine.context(step))
    if mishap == "unreadable":
        del batch.positions
    engine.host.read_ahead(batch)
    if mishap == "not shown":
        engine.apply(scores, (0, prompt, reply[:-4]))
    if mishap == "new occupant":
        engine.add(0, Params(**STRONG))
    assert torch.equal(engine.apply(scores, (0, prompt, reply))[0], expected(**STRONG))


def test_a_batch_that_has_opted_out_is_never_read(tokenizer, prompt, scores, run, downloads):
    engine = Engine(tokenizer)
    engine.add(0, Params(extra_args={"safedecode": False}))
    assert torch.equal(run(engine, scores, plain_step([(0, prompt, tokenizer.encode(PROSE))])), scores)
    assert not downloads


def test_the_rows_of_drafts_before_the_first_token_are_placeholders(tokenizer, prompt, scores, run):
    engine, step = Engine(tokenizer), plain_step([(0, prompt, [])])
    engine.add(0, Params(extra_args={"logit_bias": {" rose": 1}}))
    step["rows"].append([0, 1, len(prompt), 0])
    assert (run(engine, scores.expand(2, -1), step) != scores).any(1).tolist() == [True, False]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_a_gpu_apply_returns_while_the_forward_pass_still_runs(tokenizer, prompt, scores, expected, log):
    engine, reply, on_gpu = Engine(tokenizer, device="cuda"), tokenizer.encode(PROSE), scores.cuda()
    engine.add(0, Params(**STRONG))
    engine.apply(on_gpu, (0, prompt, reply[:-1]))  # loading a kernel for the first time waits
    context = engine.context(plain_step([(0, prompt, reply)]))
    engine.host.read_ahead(batch_of(context))
    torch.cuda._sleep(10**9)
    forward_pass = torch.cuda.current_stream().record_event()
    engine.host.apply(on_gpu, context)
    assert not forward_pass.query()
    torch.testing.assert_close(on_gpu[0].cpu(), expected(**STRONG))
    assert not log.text


def break_accept(sequence):
    sequence.reader = None


def break_adjustment(sequence):
    adjustment = sequence.adjustment()
    adjustment.penalty = Penalty(np.array([1, 2]), np.ones(3, np.float32), 1.0, False, None)
    broken = {"__slots__": (), "adjustment": lambda _: adjustment}
    sequence.__class__ = type("Broken", (type(sequence),), broken)


@pytest.mark.parametrize("damage", [break_accept, break_adjustment])
def test_a_failing_row_is_logged_and_left_unadjusted(tokenizer, prompt, scores, expected, log, damage):
    engine, reply = Engine(tokenizer), tokenizer.encode(PROSE)
    for slot in range(2):
        engine.add(slot, Params(**STRONG))
    engine.apply(scores.expand(2, -1), (0, prompt, reply[:-2]), (1, prompt, reply[:-2]))
    damage(engine.host._occupants[0].sequence)
    for length in (-1, None):
        after = engine.apply(scores.expand(2, -1), (0, prompt, reply[:length]), (1, prompt, reply[:length]))
        assert torch.equal(after[0], scores[0])
    assert torch.equal(after[1], expected(**STRONG))
    assert log.text.count("the request in slot 0 goes on") == 1
