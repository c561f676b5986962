"""Calls that the last turns have already made: how they are counted, and what the `agent` preset does about them."""

import pytest

from harness.calling import result_of, scripted
from safedecode._base.adjustment import Adjustment
from safedecode._chat import ChatFormat, Prompt, normalize_messages
from safedecode._tools import RepeatGuard
from safedecode._vocabulary import Vocabulary
from tests.support import load_tokenizer
from tests.tools.templates import BOUND, vocabulary
from tests.tools.test_guide import rendered

TOOLS = [{"name": name, "parameters": {"type": "object"}} for name in ("shell", "read", "poll")]
REMOVE, TEST = (("shell", {"command": command}) for command in ("rm -r build/tmp", "make test"))
READ, POLL = ("read", {"path": "a.py", "whole": True}), ("poll", {"job": "job-1234"})


def history(turns):
    messages = [{"role": "user", "content": "Add a stylesheet."}]
    for at, ((name, arguments), result) in enumerate(turns):
        call = {"id": f"turn{at:05}", "function": {"name": name, "arguments": arguments}}
        messages.append({"role": "assistant", "content": "", "reasoning_content": f"Try {at}.", "tool_calls": [call]})
        messages.append({"role": "tool", "content": result, "tool_call_id": call["id"]})
    return messages


def penalties(words, messages, reply):
    """The text of each token of the reply that is lowered, and by how much."""
    text = ChatFormat.of(words).probes().template.render(normalize_messages(messages, words), None, True)
    prompt = Prompt(words, words.encode(text))
    guard, lowered = RepeatGuard.of(3, prompt, words, reader := prompt.reader()), []
    for token in words.encode(reply) if guard else ():
        guard.push(adjustment := Adjustment())
        lowered += [(words.piece(token).decode(), -amounts[0]) for ids, amounts in adjustment.shifts if token in ids]
        reader.feed(words.piece(token), token)
        guard.accept(token, words.piece(token), reader)
    return lowered


def page(number):
    return "read", {"path": "log", "page": number}


@pytest.mark.parametrize("kind", BOUND)
@pytest.mark.parametrize("controls", [True, False])
def test_only_the_opener_of_a_fourth_call_is_lowered(kind, controls):
    words, reply = vocabulary(kind, controls), rendered(kind, [REMOVE])
    [(text, amount)] = penalties(words, history([(REMOVE, "done")] * 3), reply)
    assert (reply.startswith(text), amount) == (True, 8)
    assert penalties(words, history([(REMOVE, "done")] * 2), reply) == []
    assert penalties(words, history([(REMOVE, "done")] * 4), reply) == [(text, 16)]


@pytest.mark.parametrize("kind", ["hermes", "bare", "array", "xml", "python", "channels"])
@pytest.mark.parametrize("call", [REMOVE, POLL])
def test_a_call_that_is_made_all_the_same_is_the_models_own(kind, call):
    words, reply = vocabulary(kind), rendered(kind, [call])
    result = result_of(words, history([(call, "busy")] * 3), scripted(words, reply), tools=TOOLS, policy="agent")
    assert [(each.name, each.arguments, each.changes, each.repeats) for each in result.tool_calls] == [(*call, (), 3)]
    assert (result.finish_reason, len(result.loops)) == ("stop", 1)


@pytest.mark.parametrize("kind", ["named", "numbered", "xml"])
@pytest.mark.parametrize(
    ("turns", "call", "repeats"),
    [
        ([], READ, 0),
        ([(READ, "x = 1")], READ, 1),
        ([(READ, "x = 1")] * 3, TEST, 0),
        ([(READ, "x = 1"), (TEST, "1 failed")] * 3, READ, 3),
        ([(READ, "x = 1"), (TEST, "1 failed"), (TEST, "1 failed"), (TEST, "1 failed")], TEST, 3),
        ([each for n in range(4) for each in ((TEST, "1 failed"), (READ, f"x = {n}"))], TEST, 0),
        ([(page(n), "no such page") for n in (8, 9, 10)], page(11), 3),
        ([(page(n), "deleted") for n in (17, 942, 1003)], page(5), 0),
        ([(page(n), f"line {n}") for n in range(5)], page(5), 0),
        ([(POLL, f"{done}% done") for done in range(5)], POLL, 0),
        ([(POLL, "queued"), (POLL, "running"), (POLL, "running")], POLL, 2),
    ],
)
def test_repeats_count_what_brought_no_news(kind, turns, call, repeats):
    words, reply = vocabulary(kind), rendered(kind, [call])
    assert result_of(words, history(turns), scripted(words, reply), tools=TOOLS).tool_calls[0].repeats == repeats
    is_stuck = repeats >= 3 or turns == [(READ, "x = 1")] * 3
    assert bool(penalties(words, history(turns), reply)) == is_stuck


@pytest.mark.parametrize("kind", ["hermes", "xml", "pairs", "python", "nested"])
def test_the_order_of_arguments_makes_no_other_call(kind):
    words, reordered = vocabulary(kind), ("read", dict(reversed(READ[1].items())))
    result = result_of(words, history([(READ, "x")] * 2), scripted(words, rendered(kind, [reordered])), tools=TOOLS)
    assert result.tool_calls[0].repeats == 2


def test_a_users_turn_begins_the_count_again():
    messages = [*history([(REMOVE, "done")] * 3), {"role": "user", "content": "Once more."}]
    assert penalties(vocabulary("hermes"), messages, rendered("hermes", [REMOVE])) == []


@pytest.mark.parametrize("kind", ["hermes", "xml"])
def test_calls_written_as_text_are_noticed_under_a_template_with_no_tools(kind):
    words = Vocabulary.of(load_tokenizer("smollm2"))
    call = rendered(kind, [READ])
    request = {"role": "user", "content": "Add a stylesheet."}
    exchange = [
        {"role": "assistant", "content": call},
        {"role": "user", "content": "<tool_response>\nNo such file.\n</tool_response>"},
    ]
    assert penalties(words, [request, *exchange * 20], call)
    assert penalties(words, [request, *exchange], call) == []
