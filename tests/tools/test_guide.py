"""Calls under the guide, in each kind of format, with markers as control tokens and as text."""

import json
import re
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, field_validator

from harness.calling import Conversation, at_random, scripted
from safedecode import SchemaError
from safedecode._chat import ChatFormat
from safedecode._schema import WorkLimit
from safedecode._tools import ToolCall
from tests.tools.templates import BOUND, vocabulary

WEATHER = {
    "name": "get_weather",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string", "minLength": 2},
            "unit": {"enum": ["celsius", "kelvin"]},
            "days": {"type": "integer", "minimum": 1, "maximum": 10},
            "tags": {"type": "array", "items": {"type": "string"}},
            "exact": {"type": "boolean"},
            "note": {"type": ["string", "null"]},
        },
        "required": ["city", "days"],
    },
}
TOOLS = [WEATHER, {"name": "get"}]
FULL = {"days": 3, "note": None, "tags": ["a", '"}}'], "city": 'São "Paulo"\n<b>x</b>', "exact": True, "unit": "kelvin"}
CALLS = [("get_weather", FULL), ("get", {}), ("get_weather", {"city": "Oslo", "days": 10})]
OSLO = CALLS[2:]
SINGLE = ("bare", "channels")
every_format = pytest.mark.parametrize("kind", BOUND)
both_markers = pytest.mark.parametrize("controls", [True, False])


def rendered(kind, calls, **fields):
    """The calls as the template writes them."""
    entries = [
        {"id": f"functions.{name}:{at}" if kind == "numbered" else f"call0000{at}"}
        | {"function": {"name": name, "arguments": arguments}}
        for at, (name, arguments) in enumerate(calls)
    ]
    message = {"role": "assistant", "content": "", "tool_calls": entries, **fields}
    chat, user = ChatFormat.of(vocabulary(kind)), {"role": "user", "content": "?"}
    return chat.render([user, message]).removeprefix(chat.render([user], None, True)).removesuffix("<|stop|>")


def write(kind, reply, tools=TOOLS, controls=True, tokenizer=None, **options):
    words = vocabulary(kind, controls, tokenizer)
    return Conversation(words, tools, **{"budget": 500, **options}).write(scripted(words, reply))


def made(conversation):
    return [(call.name, call.arguments) for call in conversation.guide.calls]


def shortest(words, tools):
    with pytest.raises(SchemaError, match="too small for a tool call") as refusal:
        Conversation(words, tools, budget=1, choice="required")
    return int(re.search(r"max_new_tokens=(\d+)", str(refusal.value))[1])


@every_format
@both_markers
def test_right_calls_come_out_unchanged(kind, controls):
    calls = CALLS[:1] if kind in SINGLE else CALLS
    reply = rendered(kind, calls)
    conversation = write(kind, reply, controls=controls)
    assert (conversation.text, made(conversation)) == (reply, calls)
    assert (conversation.guide.outcome().valid, conversation.guide.outcome().forced) == (True, [])


@pytest.mark.parametrize(
    ("kind", "tokenizer"), [("hermes", "multilingual"), ("xml", "sentencepiece"), ("typed", "smollm2")]
)
def test_tokens_may_cross_the_borders_of_markers_and_values(kind, tokenizer):
    reply = "Looking.\n" + rendered(kind, CALLS) + "Done."
    conversation = write(kind, reply, controls=False, tokenizer=tokenizer)
    assert (conversation.text, made(conversation)) == (reply, CALLS)


@every_format
@both_markers
def test_random_calls_are_valid_within_a_tight_budget(kind, controls):
    words = vocabulary(kind, controls)
    for slack in (0, 5, 19):
        budget = shortest(words, [WEATHER]) + slack
        conversation = Conversation(words, [WEATHER], budget=budget, choice="required").write(at_random(words, slack))
        assert conversation.guide.outcome().valid, conversation.text
        for call in conversation.guide.calls:
            jsonschema.validate(call.arguments, WEATHER["parameters"])


@pytest.mark.parametrize("kind", ["python", "braces"])
def test_an_unlisted_key_may_be_any_word_and_the_words_are_not_tried_one_by_one(kind):
    tools = [{"name": "f", "parameters": {"additionalProperties": {"type": "integer"}}}]
    calls = [("f", {"p": 1, "quota": 2})]
    reply, words = rendered(kind, calls).replace(",q", ", q"), vocabulary(kind, True, "smollm2")
    with WorkLimit(200_000):
        conversation = write(kind, reply, tools, tokenizer="smollm2")
    assert (conversation.tokens[:-1], made(conversation)) == (words.encode(reply), calls)
    for budget in range(shortest(words, tools), len(conversation.tokens)):
        assert write(kind, reply, tools, tokenizer="smollm2", budget=budget, choice="required").guide.outcome().valid


@pytest.mark.parametrize("kind", ["hermes", "bare", "array", "xml", "pairs"])
def test_at_any_budget_a_call_is_the_models_own_or_says_that_it_is_not(kind):
    wanted = {"tags": ["sea", "sun"], "days": 10, "city": "the old town of Rio de Janeiro"}
    reply, seen = rendered(kind, [("get_weather", wanted)]), set()
    length = len(vocabulary(kind).encode(reply))
    for budget in (8, *range(length - 28, length + 3, 3)):
        guide = write(kind, reply, [WEATHER], budget=budget).guide
        outcome = guide.outcome()
        assert outcome.valid is not False
        if not guide.calls:
            assert outcome.forced == [""] or kind == "bare"
        elif guide.calls[0].arguments != wanted:
            assert guide.calls[0].forced
            assert outcome.closed
            in_call = [f"/0/arguments{pointer}" for pointer in guide.calls[0].forced]
            assert outcome.forced in (in_call, [*in_call, ""])  # in a list, a further call may have been cut too
        seen.add(tuple(guide.calls[0].forced) if guide.calls else None)
    assert () in seen
    assert any(pointers and "/city" in pointers for pointers in seen)


@pytest.mark.parametrize("kind", ["hermes", "array", "typed"])
def test_a_second_call_with_no_room_is_not_opened_and_the_caller_is_told(kind):
    budget = len(vocabulary(kind).encode(rendered(kind, OSLO))) + 6
    conversation = write(kind, rendered(kind, OSLO * 2), [WEATHER], budget=budget)
    assert conversation.guide.calls == (ToolCall(*OSLO[0]),)
    assert (conversation.guide.outcome().closed, conversation.guide.outcome().forced) == (True, [""])


@pytest.mark.parametrize("kind", ["hermes", "named", "xml", "pairs", "channels"])
@pytest.mark.parametrize(
    "call",
    [
        ("launch", {}),
        ("get_weather", {"city": "Oslo", "days": 50}),
        ("get_weather", {"city": "Oslo"}),
        ("get_weather", {"city": "Oslo", "days": 1, "unit": "rankine"}),
        ("get_weather", {"city": "Oslo", "days": 1, "wind": 1}),
    ],
)
def test_a_wrong_call_is_made_to_fit(kind, call):
    guide = write(kind, rendered(kind, [*OSLO, call][kind in SINGLE :]), budget=100).guide
    assert guide.outcome().valid
    assert len(guide.calls) == 2 - (kind in SINGLE)
    if guide.calls[-1].name != "get":
        jsonschema.validate(guide.calls[-1].arguments, WEATHER["parameters"] | {"additionalProperties": False})


@both_markers
@pytest.mark.parametrize(
    ("kind", "reply"),
    [
        ("hermes", "It is sunny, and 3 < 4."),
        ("hermes", "I write `<tool_call>` first. The <tool_call> tag opens one."),
        ("hermes", 'Like so:\n```\n<tool_call>\n{"name": "example", "arguments": {}}\n</tool_call>\n```'),
        ("hermes", '{"name": "get", "arguments": {}}'),
        ("hermes", '<think>Perhaps\n<tool_call>\n{"name": "no</think>No.'),
        ("named", "It says [TOOL_CALLS] before each."),
        ("bare", '{"name": "Ada", "age": 36}'),
        ("bare", '{"name": "get_weather", "description": "the forecast"}'),
        ("bare", 'Like so:\n```json\n{"name": "get", "parameters": {}}\n```'),
        ("channels", "<|channel|>final<|message|>Call copy(a, to=b)."),
    ],
)
def test_a_plain_answer_is_never_turned_into_a_call(kind, reply, controls):
    conversation = write(kind, reply, controls=controls)
    assert (conversation.text, made(conversation), conversation.guide.outcome().valid) == (reply, [], None)


@pytest.mark.parametrize(
    ("kind", "reply"),
    [
        ("hermes", 'I will look it up <tool_call>{\n  "name":"get",\n  "arguments":{}\n}</tool_call>'),
        ("bare", 'Looking.\n{"type": "function", "name": "get", "parameters": {}}'),
        ("array", '[TOOL_CALLS] [{"name": "get", "arguments": {}}]'),
        ("named", "Looking.[TOOL_CALLS]get[ARGS]{}"),
        ("channels", "<|channel|>commentary to=functions.get <|constrain|>json<|message|>{}<|call|>"),
    ],
)
@both_markers
def test_a_call_may_be_spelt_as_models_do_rather_than_as_the_template_does(kind, reply, controls):
    conversation = write(kind, reply, controls=controls)
    assert (conversation.text, made(conversation)) == (reply, [("get", {})])


def test_a_bare_call_may_follow_another_on_its_line():
    assert made(write("bare, several", rendered("bare, several", CALLS))) == CALLS


def test_a_bare_call_of_an_unknown_tool_is_reported():
    outcome = write("bare", '{"name": "launch", "parameters": {}}').guide.outcome()
    assert outcome.valid is False
    assert "'launch'" in outcome.error


def test_raw_strings_keep_their_own_newlines_and_may_lack_the_templates():
    reply = (
        "<tool_call>\n<function=get_weather>\n<parameter=city>\n\n a\n\n</parameter>\n<parameter=note>\n12</parameter>"
    )
    conversation = write("xml", reply + "<parameter=days>\n2\n</parameter></function></tool_call>")
    assert made(conversation) == [("get_weather", {"city": "\n a\n", "note": "12", "days": 2})]


def test_unlisted_xml_parameters_are_bound_and_unique():
    tools = [{"name": "set", "parameters": {"additionalProperties": {"type": "integer"}}}]
    reply = rendered("pairs", [("set", {"a": 1, "b": 2})])
    assert made(write("pairs", reply, tools)) == [("set", {"a": 1, "b": 2})]
    guide = write("pairs", reply.replace(">b<", ">a<"), tools, budget=40).guide
    assert guide.outcome().valid
    assert len(guide.calls[0].arguments) == 2


@both_markers
@pytest.mark.parametrize("kind", ["hermes", "bare", "channels"])
def test_a_required_call_may_follow_reasoning_which_ends_in_time(kind, controls):
    reply = rendered(kind, OSLO, **dict.fromkeys(["thinking", "reasoning_content"], "Let me think. " * 20))
    assert write(kind, reply, controls=controls, choice="required").text == reply
    guide = write(kind, reply, controls=controls, choice="required", budget=60).guide
    assert guide.outcome().valid
    assert guide.calls


@pytest.mark.parametrize("kind", ["hermes", "bare", "xml", "channels"])
def test_tool_choice(kind):
    assert write(kind, "No need.", choice="required", budget=60).guide.calls
    assert [name for name, _ in made(write(kind, rendered(kind, OSLO), choice="get"))] == ["get"]
    assert made(write(kind, rendered(kind, OSLO), choice="none")) == []


@pytest.mark.parametrize("kind", ["hermes", "array", "section"])
def test_without_parallel_calls_the_first_ends_the_reply(kind):
    conversation = write(kind, rendered(kind, OSLO * 2), parallel=False)
    assert made(conversation) == OSLO
    assert conversation.tokens[-1] == conversation.eos


def test_the_end_waits_for_min_tokens():
    assert len(write("bare", rendered("bare", OSLO), min_tokens=50).tokens) == 51


def test_a_closer_that_ends_the_reply_is_left_to_do_so():
    words = vocabulary("channels")
    [call], reply = words.encode("<|call|>"), rendered("channels", OSLO)
    conversation = Conversation(words, TOOLS, eos_ids=frozenset([call]))
    for token in words.encode(reply):
        assert (mask := conversation.guide.allowed()) is None or mask[token]
        conversation.accept(token)
    assert (made(conversation), conversation.guide.outcome().valid) == (OSLO, True)


@pytest.mark.parametrize("kind", ["hermes", "bare", "channels"])
@both_markers
def test_with_a_schema_the_reply_is_a_call_or_an_answer_that_fits(kind, controls):
    options = {"schema": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}}
    options |= {"controls": controls, "budget": 60}
    header = "<|channel|>final<|message|>" * (kind == "channels")
    assert made(write(kind, rendered(kind, OSLO), **options)) == OSLO
    assert write(kind, header + '{"name": "get"}', **options).guide.outcome().data == {"name": "get"}
    assert write(kind, header + "Sunny.", **options).guide.outcome().valid


def test_a_schema_that_could_never_apply_is_refused():
    with pytest.raises(SchemaError, match="drop one of them"):
        write("hermes", "", schema={"type": "object"}, choice="required")


@pytest.mark.parametrize("kind", ["hermes", "xml"])
def test_a_prefilled_call_goes_on(kind):
    head, _, rest = rendered(kind, OSLO).partition("slo")
    assert made(write(kind, "slo" + rest, prefill=head)) == OSLO
    with pytest.raises(SchemaError, match="the prompt ends in a tool call"):
        write(kind, "", prefill=head.replace("get_weather", "launch"))


@pytest.mark.parametrize("kind", ["hermes", "xml"])
def test_forks_go_their_own_ways(kind):
    words = vocabulary(kind)
    texts = [rendered(kind, [("get_weather", {"city": city, "days": 1})] * 2) for city in ("New York", "New Delhi")]
    york, delhi = map(words.encode, texts)
    shared = next(at for at in range(len(york)) if york[at] != delhi[at])
    trunk = Conversation(words, TOOLS, budget=200)
    for token in york[:shared]:
        trunk.accept(token)
    states = [(trunk.guide.fork(), trunk.reader.fork()) for _ in texts]
    for (guide, reader), tokens, city in zip(states, (york, delhi), ("New York", "New Delhi"), strict=True):
        counts = []
        for token in tokens[shared:]:
            assert (mask := guide.allowed()) is None or mask[token]
            reader.feed(words.piece(token), token)
            guide.accept(token, reader)
            counts.append(len(guide.calls))
        assert [call.arguments["city"] for call in guide.calls] == [city, city]
        assert 1 in counts  # a stream sees the first call before the second is written
    assert trunk.guide.calls == ()


def test_a_call_that_is_cut_or_took_a_masked_token_is_no_call():
    reply = rendered("hermes", OSLO)
    cut = write("hermes", reply, budget=12, on_budget="cut")
    assert (made(cut), cut.guide.outcome().valid, cut.guide.is_cut(cut.reader)) == ([], False, True)
    beam = Conversation(vocabulary("hermes"), TOOLS, budget=100)
    for token in beam.vocabulary.encode(reply.replace("10", "50")):
        beam.accept(token)
    assert (beam.guide.calls, beam.guide.outcome().valid) == ((), False)


def test_a_pushed_value_is_listed():
    conversation = Conversation(vocabulary("xml"), TOOLS)
    for token in conversation.vocabulary.encode(rendered("xml", OSLO)):
        if conversation.text.endswith("Os"):
            conversation.guide.note_push()
        conversation.accept(token)
    assert conversation.guide.calls[0].forced == ["/city"]
    assert not conversation.guide.outcome().closed


class Order(BaseModel):
    size: Literal["S", "L"]
    count: int

    @field_validator("count")
    @classmethod
    def is_even(cls, count):
        assert count % 2 == 0, "they come in pairs"
        return count


def test_a_models_own_validators_have_the_last_word():
    calls = [("Order", {"size": "S", "count": count}) for count in (2, 3)]
    conversation = write("hermes", rendered("hermes", calls), [Order])
    assert made(conversation) == calls[:1]
    assert conversation.guide.outcome().valid is False
    assert "pairs" in conversation.guide.outcome().error


@every_format
def test_the_message_renders_as_the_reply(kind):
    calls = CALLS[:1] if kind in SINGLE else CALLS
    conversation = write(kind, rendered(kind, calls))
    message = json.loads(json.dumps(conversation.guide.message("")))
    ids = [call["id"] for call in message["tool_calls"]]
    assert ids == [call.id for call in conversation.guide.calls]
    assert len(set(ids)) == len(calls)
    text = ChatFormat.of(conversation.vocabulary).render([{"role": "user", "content": "?"}, message])
    for at, id_ in enumerate(ids if kind != "numbered" else ()):
        text = text.replace(id_, f"call0000{at}")
    assert text.count(conversation.text) == 1


def test_where_the_template_drops_calls_the_message_holds_them_as_text():
    reply = rendered("hermes", OSLO)
    chat = ChatFormat.of(vocabulary("instructed"))
    message = chat.adapt(write("instructed", reply).guide.message("Looking."))
    assert message["content"] == chat.adapt(message)["content"] == "Looking.\n" + reply
