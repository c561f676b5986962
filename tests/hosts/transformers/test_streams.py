"""`stream`, `astream` and `agenerate`."""

import asyncio
import threading
import time

import pytest
from pydantic import BaseModel

import safedecode
from safedecode import PolicyError, SafeDecodeError
from tests.support import load_tokenizer, tiny_llama

MIXED = 'Voilà 🦜:\n\n```python\nx = [1]\n```\n\nAnd {"tags": ["añb", 12], "ok": true} done.'
ENDLESS = {"max_new_tokens": 2000, "min_new_tokens": 2000, "do_sample": True}


class Order(BaseModel):
    item: str
    count: int


async def listed(events):
    return [event async for event in events]


@pytest.mark.parametrize("is_async", [False, True])
def test_events_carry_whole_characters_their_mode_and_the_document(model, tokenizer, writes, is_async):
    arguments, way = (model, tokenizer, "Hi"), {"logits_processor": writes(MIXED)}
    if is_async:
        events = asyncio.run(listed(safedecode.astream(*arguments, **way)))
    else:
        events = list(safedecode.stream(*arguments, **way))
    assert "".join(event.text for event in events) == events[-1].result.text == MIXED
    assert [event.result is None for event in events] == [True] * (len(events) - 1) + [False]
    modes = {event.text.strip(): event.mode for event in events}
    assert (modes["🦜"], modes["x"], modes["true"], modes["done"]) == ("prose", "code", "json", "prose")
    partials = [event.partial for event in events]
    assert partials[0] is None
    assert {"tags": ["añ"]} in partials
    assert {"tags": ["añb", 1]} not in partials
    assert partials[-1] == {"tags": ["añb", 12], "ok": True}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"schema": Order},
        {"schema": int},
        {"schema": Order, "schema_scope": "block"},
        {"do_sample": True, "seed": 1, "logprobs": True, "drafts": False},
        {"prompt_lookup_num_tokens": 2},
    ],
)
@pytest.mark.parametrize("name", ["smollm2", "sentencepiece"])
def test_a_stream_is_what_generate_gives(name, options):
    tokenizer = load_tokenizer(name)
    arguments, options = (tiny_llama(tokenizer), tokenizer, "Hi"), {"max_new_tokens": 30, **options}
    events = list(safedecode.stream(*arguments, **options))
    result = safedecode.generate(*arguments, **options)
    assert events[-1].result == result
    assert "".join(event.text for event in events) == result.text
    if "schema" in options:
        assert events[-1].partial == (result.data.model_dump() if options["schema"] is Order else result.data)


@pytest.mark.parametrize(("schema", "data"), [(int, 12), (list[int], [])])
def test_the_last_partial_is_the_data_however_short(model, tokenizer, writes, schema, data):
    way = {"schema": schema, "schema_scope": "block", "logits_processor": writes(f"So:\n```json\n{data}\n```")}
    *_, last = safedecode.stream(model, tokenizer, "Hi", **way)
    assert last.partial == last.result.data == data


def test_the_document_includes_its_prefill(model, tokenizer, writes):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": '{"item": "t'}]
    for schema in (None, Order):
        events = safedecode.stream(
            model, tokenizer, messages, schema=schema, logits_processor=writes('ea", "count": 2}')
        )
        assert list(events)[-1].partial == {"item": "tea", "count": 2}


@pytest.mark.parametrize(("stop", "text"), [("two, thr", "One, "), ("two, four", "One, two, three"), ("e!", None)])
def test_no_part_of_a_stop_text_is_shown(model, tokenizer, writes, stop, text):
    events = list(safedecode.stream(model, tokenizer, "Hi", stop=stop, logits_processor=writes("One, two, three")))
    assert "".join(event.text for event in events) == events[-1].result.text == (text or "One, two, three")


def test_leaving_the_loop_stops_the_model_within_a_token(model, tokenizer, forwards, writes):
    threads = threading.active_count()
    for count, _ in enumerate(safedecode.stream(model, tokenizer, "Hi", logits_processor=writes(" a b c d e f g")), 1):
        time.sleep(0.05)
        if count == 3:
            break
    assert len(forwards) <= 4
    assert threading.active_count() == threads


@pytest.mark.parametrize("function", ["astream", "agenerate"])
def test_cancelling_stops_the_model_and_the_event_loop_stays_free(model, tokenizer, forwards, function):
    loop_threads = set()

    def spy(ids, scores):
        loop_threads.add(threading.current_thread() is threading.main_thread())
        return scores

    async def cancel():
        begun = getattr(safedecode, function)(model, tokenizer, "Hi", logits_processor=[spy], **ENDLESS)
        task = asyncio.create_task(listed(begun) if function == "astream" else begun)
        while len(forwards) < 3:
            await asyncio.sleep(0.001)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        count = len(forwards)
        await asyncio.sleep(0.3)
        return count

    assert len(forwards) == 0
    count = asyncio.run(cancel())
    assert len(forwards) <= count + 1
    assert loop_threads == {False}


def test_agenerate_gives_what_generate_does(model, tokenizer):
    arguments, way = (model, tokenizer, ["Hi", "Hello there"]), {"schema": Order, "max_new_tokens": 20}
    assert asyncio.run(safedecode.agenerate(*arguments, **way)) == safedecode.generate(*arguments, **way)


def test_an_error_reaches_the_caller(model, tokenizer):
    def fail(ids, scores):
        raise ZeroDivisionError

    arguments = (model, tokenizer, "Hi")
    with pytest.raises(ZeroDivisionError):
        list(safedecode.stream(*arguments, logits_processor=[fail]))
    with pytest.raises(ZeroDivisionError):
        asyncio.run(listed(safedecode.astream(*arguments, logits_processor=[fail])))
    with pytest.raises(ZeroDivisionError):
        asyncio.run(safedecode.agenerate(*arguments, logits_processor=[fail]))
    with pytest.raises(PolicyError, match="num_beams=1"):
        list(safedecode.stream(*arguments, num_beams=2))
    with pytest.raises(SafeDecodeError, match="one prompt"):
        list(safedecode.stream(model, tokenizer, ["Hi", "Ho"]))


def test_agenerate_does_not_hang_on_stop_iteration(model, tokenizer):
    begun = safedecode.agenerate(model, tokenizer, "Hi", logits_processor=[lambda ids, scores: next(iter(()))])
    with pytest.raises(RuntimeError, match="StopIteration"):
        asyncio.run(asyncio.wait_for(begun, 60))
