"""Calls as real models write them, and what a `Result` says of them."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

from harness.calling import result_of, scripted, two_turn_faults, with_template
from safedecode import Change, Policy
from safedecode._base.adjustment import Adjustment
from safedecode._chat import ChatFormat, Prompt
from safedecode._core import Reply, Rules, Sequence, Task
from safedecode._hosts.tensors import adjust
from safedecode._reading import Zone
from tests.tools.templates import vocabulary
from tests.tools.test_guide import OSLO, TOOLS, both_markers, every_format, rendered

ASK = [{"role": "user", "content": "Weather?"}]
XML_CALL = rendered("xml", OSLO)
ANSWER = {"type": "object", "properties": {"sky": {"type": "string"}}, "required": ["sky"]}
every_notation = pytest.mark.parametrize("kind", ["hermes", "xml", "pairs", "cdata", "python", "braces", "nested"])


def tool(**properties):
    return [{"name": "f", "parameters": {"properties": properties, "required": list(properties)}}]


def result(kind, *replies, controls=True, tools=TOOLS, messages=ASK, **options):
    """Changed calls are kept, since these tests are about what is said of them."""
    words = vocabulary(kind, controls)
    options.setdefault("keep_changed_calls", True)
    return result_of(words, messages, scripted(words, *replies), tools=tools, **options)


def made(outcome):
    return [(call.name, call.arguments) for call in outcome.tool_calls]


@every_format
def test_an_agent_goes_through_two_turns(kind):
    assert list(two_turn_faults(vocabulary(kind))) == []


@pytest.mark.filterwarnings("ignore:this chat template writes tool calls but")
def test_an_agent_goes_through_two_turns_with_real_templates():
    if not (folder := os.environ.get("SAFEDECODE_TEMPLATES")):
        pytest.skip("needs llama.cpp's folder of chat templates (SAFEDECODE_TEMPLATES)")
    texts = (path.read_text(encoding="utf-8") for path in Path(folder).glob("*.jinja"))
    vocabularies = (with_template(vocabulary("hermes"), text, controls=True) for text in texts)
    assert sum(not any(two_turn_faults(each)) for each in vocabularies if ChatFormat.of(each).call_syntax) >= 58


@both_markers
@pytest.mark.parametrize("ending", ["", "\n</think>\n\n"])
@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}, {"schema": ANSWER}])
def test_whole_calls_that_end_the_reasoning_and_the_reply_are_made(ending, controls, options):
    outcome = result("thinking", f"Look it up.\n{XML_CALL}\n{XML_CALL}{ending}", controls=controls, **options)
    assert (made(outcome), outcome.valid, outcome.finish_reason) == (OSLO * 2, True, "stop")
    assert (outcome.reasoning, outcome.message["content"]) == ("Look it up.", "")


@both_markers
@pytest.mark.parametrize("rest", ["\nOr not.", "\nOr not.</think>", "</think>Sunny."])
def test_a_draft_that_more_text_follows_is_no_call(rest, controls):
    outcome = result("thinking", XML_CALL + rest, controls=controls)
    assert (outcome.tool_calls, outcome.valid) == ([], None)
    assert outcome.reasoning.startswith(XML_CALL)


def test_only_the_call_after_a_draft_is_made():
    draft = XML_CALL.replace("Oslo", "Rome")
    assert made(result("thinking", f"{draft}</think>{XML_CALL}")) == OSLO
    assert made(result("thinking", f"{draft}\nNo, the other.\n{XML_CALL}")) == OSLO


def test_a_last_draft_that_fits_no_tool_is_reported():
    outcome = result("thinking", XML_CALL.replace("10", "50") + "</think>")
    assert (outcome.tool_calls, outcome.valid) == ([], False)


@pytest.mark.parametrize("options", [{}, {"schema": ANSWER}])
def test_answer_tokens_does_not_cut_a_call(options):
    reply = f"Look it up.\n{XML_CALL}"
    outcome = result("thinking", reply, max_new_tokens=200, answer_tokens=180, **options)
    assert (outcome.text, made(outcome), outcome.changes) == (reply, OSLO, ())


@both_markers
@pytest.mark.parametrize("closer", ["", "\n</tool_call>"])
def test_a_calls_own_tag_opens_it_at_the_start_of_a_line(closer, controls):
    call = XML_CALL.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>")
    outcome = result("xml", f"Looking.\n{call}{closer}", controls=controls)
    assert (made(outcome), outcome.message["content"], outcome.finish_reason) == (OSLO, "Looking.", "stop")
    for mention in (f"I would write {call}", f"```\n{call}\n```"):
        assert result("xml", mention, controls=controls).tool_calls == []


@pytest.mark.parametrize(
    ("kind", "reply"),
    [
        ("bare", '{"name": "get_weather", "arguments": {"city": "Oslo", "days": 10}}'),
        ("python", '<|call|>[get_weather(\n  city="Oslo",\n  days=10,\n)]<|done|>'),
        ("bare python", "[get_weather(days=10, city='\\u004fslo')]"),
        ("quoted", '[get_weather(city="Oslo", days="10")]'),
        ("quoted", '[get_weather(city="Oslo", days=10)]'),
        ("listed", '<|tool_call_start|>[get_weather(city="Oslo", days=10)]<|tool_call_end|>'),
        ("trailer", '<|call|>get_weather{city:<|"|>Oslo<|"|>,days:10}<|done|>'),
        ("trailer", '<|call|>get_weather{city:<|"|>Oslo<|"|>,days:10}<|done|><|your_turn|>'),
    ],
)
def test_other_spellings_of_a_call(kind, reply):
    outcome = result(kind, reply)
    assert (outcome.text, made(outcome), outcome.changes) == (reply, OSLO, ())
    assert outcome.message["content"] == (reply if kind == "listed" else "")


@every_notation
@both_markers
def test_a_value_that_mentions_markers_arrives_whole(kind, controls):
    text = "end it with </parameter> or </arg_value>, then </tool_call>; x.split('</think>') <|done|> \\n\nand so on"
    calls = [("get_weather", {"city": text, "days": 1})]
    outcome = result(kind, "Writing.\n" + rendered(kind, calls), controls=controls)
    assert (made(outcome), outcome.changes) == (calls, ())
    assert (outcome.message["content"], outcome.reasoning) == ("Writing.", "")


@pytest.mark.parametrize("kind", ["xml", "pairs", "typed", "braces", "nested"])
def test_with_no_tools_the_reader_too_stays_in_a_call_that_mentions_its_closer(kind):
    reply = rendered(kind, [("f", {"a": "</parameter> and </tool_call>, </tool_calls> or <tool_call|> and so on"})])
    words = vocabulary(kind)
    reader = Prompt(words, words.encode(ChatFormat.of(words).render(ASK, None, True))).reader()
    before, _, after = reply.partition(" so on")
    for text, part in ((before, "call"), (after + "Done", "content")):
        for token in words.encode(text):
            reader.feed(words.piece(token), token)
        assert reader.part == part


def test_a_guarded_string_may_hold_the_rest_of_a_call():
    calls = [("get_weather", {"city": 'a</param><param name="days">2</param></function>', "days": 1})]
    assert made(result("cdata", rendered("cdata", calls))) == calls


NODE = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "kids": {"type": "array", "items": {"$ref": "#/$defs/n"}}},
}


@pytest.mark.parametrize("kind", ["xml", "cdata", "python", "braces", "nested"])
@both_markers
def test_nested_values_are_written_as_the_template_writes_them(kind, controls):
    properties = {"tree": {"$ref": "#/$defs/n"}, "any": {}, "counts": {"additionalProperties": {"type": "integer"}}}
    tools = [{"name": "f", "parameters": {"properties": properties, "$defs": {"n": NODE}}}]
    arguments = {
        "tree": {"name": "it's", "kids": [{"name": "x", "kids": []}, {"name": "y"}]},
        "any": ["x", 1.5, True, [None], {"k": "v"}, ""],
        "counts": {"São Paulo": 1, "b": 2},
    }
    outcome = result(kind, rendered(kind, [("f", arguments)]), tools=tools, controls=controls)
    assert (made(outcome), outcome.changes) == ([("f", arguments)], ())


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "number"]}, "3.10", "3.10"),
        ({"type": ["string", "number"]}, "3.1", 3.1),
        ({"type": "string"}, "3.10", "3.10"),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": "integer", "enum": [1], "nullable": True}, "None", None),
        ({"type": "string"}, "null", "null"),
    ],
)
def test_an_xml_value_has_the_type_that_loses_nothing(schema, text, value):
    assert made(result("xml", rendered("xml", [("f", {"a": text})]), tools=tool(a=schema))) == [("f", {"a": value})]


@pytest.mark.parametrize("kind", ["xml", "python"])
def test_a_tool_may_require_one_key_or_another(kind):
    properties = {"id": {"type": "integer"}, "name": {"type": "string"}}
    tools = [
        {"name": "f", "parameters": {"properties": properties, "anyOf": [{"required": [key]} for key in properties]}}
    ]
    for arguments in ({"id": 1}, {"name": "x"}, {"name": "x", "id": 1}):
        assert made(result(kind, rendered(kind, [("f", arguments)]), tools=tools)) == [("f", arguments)]
    assert made(result(kind, *(rendered(kind, [("f", each)]) for each in ({}, {"id": 1})), tools=tools)) == [
        ("f", {"id": 1})
    ]


@every_notation
@pytest.mark.parametrize(
    ("schema", "wanted", "taken", "pointer", "begun"),
    [
        ({"enum": ["USD", "EUR"]}, "JPY", "USD", "/a", "J"),
        ({"type": "string", "maxLength": 3}, "the end", "the", "/a", "the "),
        ({"type": "string", "maxLength": 4}, "a (b)", "a (b", "/a", "a (b)"),
        ({"type": "integer"}, 0.46, 0.0, "/a", "0.4"),
        ({"type": "array", "items": {"type": "integer", "maximum": 5}}, [1, 9], [1, 5], "/a/1", "9"),
        ({"type": "array", "items": {"type": "integer"}, "maxItems": 1}, [1, 2], [1], "/a", ""),
        ({"type": "array", "items": {"type": "integer"}, "minItems": 2}, [1], [1, 2], "/a", ""),
    ],
)
def test_a_value_that_the_mask_overruled_is_reported(kind, schema, wanted, taken, pointer, begun):
    replies = (rendered(kind, [("f", {"before": "é", "a": each, "after": 1})]) for each in (wanted, taken))
    outcome = result(kind, *replies, tools=tool(before={"type": "string"}, a=schema, after={"type": "integer"}))
    [call] = outcome.tool_calls
    pointer += "/1" * (kind == "nested" and "minItems" in schema)  # there the list has no bracket to blame
    assert (call.arguments["a"], call.forced, outcome.forced) == (taken, [pointer], [f"/0/arguments{pointer}"])
    assert (call.changes[0].cause, call.changes[0].wanted[: len(begun)], outcome.finish_reason) == (
        "schema",
        begun,
        "stop",
    )


@pytest.mark.parametrize("kind", ["hermes", "cdata", "python", "braces"])
@pytest.mark.parametrize(
    ("schema", "wanted", "taken", "pointer"),
    [
        ({"maxItems": 1}, [{"x": 1}, {"x": 2}], [{"x": 1}], ""),
        ({"minItems": 2}, [{"x": 1}], [{"x": 1}, {"x": 2}], ""),
        ({"maxItems": 1}, [["a"], ["b"]], [["a"]], ""),
        ({"items": {"type": "string"}}, [None], ["a"], "/0"),
    ],
)
def test_a_change_just_after_a_bracket_is_reported(kind, schema, wanted, taken, pointer):
    replies = (rendered(kind, [("f", {"a": each})]) for each in (wanted, taken))
    [call] = result(kind, *replies, tools=tool(a={"type": "array", **schema})).tool_calls
    assert (call.arguments, call.forced) == ({"a": taken}, ["/a" + pointer])


@pytest.mark.parametrize(("kind", "controls"), [("pairs", False), ("cdata", True), ("nested", True)])
def test_a_string_that_had_to_take_in_its_closer_is_reported(kind, controls):
    replies = (rendered(kind, [("f", {"a": each})]) for each in ("ab", "abc"))
    tools = tool(a={"type": "string", "minLength": 3})
    [call] = result(kind, *replies, tools=tools, controls=controls, parallel_tool_calls=False).tool_calls
    assert (call.arguments["a"][-1], call.forced) == (">", ["/a"])


@every_notation
def test_an_optional_argument_that_the_budget_left_out_is_reported(kind):
    tools = [{"name": "f", "parameters": {"properties": {"a": {"type": "null"}, "dry_run": {"type": "boolean"}}}}]
    whole, short = (rendered(kind, [("f", each)]) for each in ({"a": None, "dry_run": True}, {"a": None}))
    budget = len(vocabulary(kind, False).encode(short)) + 2
    [call] = result(kind, whole, short, tools=tools, controls=False, max_new_tokens=budget).tool_calls
    assert ("dry_run" in call.arguments, "" in call.forced) == (False, True)


@every_notation
@pytest.mark.parametrize("more", ["<b>", "</b>", '"', "\nb"])
def test_a_string_that_would_have_gone_on_as_its_closer_begins_is_reported(kind, more):
    replies = (rendered(kind, [("f", {"a": each})]) for each in ("ab" + more, "ab"))
    [call] = result(kind, *replies, tools=tool(a={"enum": ["ab"]}), controls=False).tool_calls
    assert (call.arguments, call.forced) == ({"a": "ab"}, ["/a"])


def test_a_string_that_the_budget_cut_at_the_end_of_a_line_is_reported():
    whole, short = (rendered("xml", [("f", {"a": each, "b": 1})]) for each in ("x\n" * 40, "x"))
    tools, least = tool(a={"type": "string"}, b={"type": "integer"}), len(vocabulary("xml").encode(short))
    for budget in range(least + 8, least + 12):
        [call] = result("xml", whole, tools=tools, max_new_tokens=budget).tool_calls
        assert "/a" in call.forced


@pytest.mark.parametrize("kind", ["xml", "typed", "python", "braces", "nested"])
@pytest.mark.parametrize(
    ("schema", "wanted", "taken"),
    [({"type": "string", "pattern": "^x"}, 7, "x"), ({"type": "array"}, "seven", [7]), ({"type": "integer"}, "no", 7)],
)
def test_a_value_of_another_type_is_reported(kind, schema, wanted, taken):
    replies = (rendered(kind, [("f", {"a": each})]) for each in (wanted, taken))
    [call] = result(kind, *replies, tools=tool(a=schema), controls=False).tool_calls
    assert (call.arguments, call.forced) == ({"a": taken}, ["/a"])


def test_a_value_that_a_blank_put_off_is_reported():
    replies = (f"<|call|>[f(a=[{item}])]<|done|>" for item in ("7", " None"))
    [call] = result("python", *replies, tools=tool(a={"type": "array", "items": {"type": "null"}})).tool_calls
    assert (call.arguments, call.forced) == ({"a": [None]}, ["/a/0"])


def test_a_string_that_would_have_been_empty_is_reported():
    replies = (rendered("xml", [("f", {"a": each})]) for each in ("", "2024-01-05"))
    [call] = result("xml", *replies, tools=tool(a={"type": "string", "format": "date"})).tool_calls
    assert (call.arguments, call.forced) == ({"a": "2024-01-05"}, ["/a"])


@pytest.mark.parametrize("gap", ["", " "])
def test_a_later_calls_name_that_the_mask_changed_is_reported(gap):
    replies = (f"<|call|>[get(),{name}()]<|done|>" for name in (" launch", gap + "get"))
    assert [call.forced for call in result("python", *replies).tool_calls] == [[], [""]]


def test_a_name_that_the_budget_cut_to_another_tools_is_reported():
    tools = [*tool(a={"type": "null"}), {**tool(a={"type": "string", "minLength": 60})[0], "name": "fq"}]
    replies = (rendered("pairs", [call]) for call in (("fq", {"a": "x" * 60}), ("f", {"a": None})))
    [call] = result("pairs", *replies, tools=tools, max_new_tokens=16).tool_calls
    assert (call.name, call.forced[:1]) == ("f", [""])


def test_a_call_that_the_budget_kept_out_of_a_list_is_reported():
    one, two = rendered("section", OSLO), rendered("section", OSLO * 2)
    outcome = result("section", two, one, max_new_tokens=len(vocabulary("section").encode(one)) + 1)
    assert (made(outcome), outcome.forced, outcome.finish_reason) == (OSLO, [""], "closed")


def test_a_call_that_began_as_another_tag_is_reported():
    way = {"controls": False, "schema": ANSWER, "max_reasoning_tokens": 0}  # or the tag would become <think>
    [call] = result("hermes", "<b>Sunny.</b>", rendered("hermes", OSLO), **way).tool_calls
    assert call.changes == (Change("", "schema", "<b"),)


@every_notation
@pytest.mark.parametrize("wanted", ["launch", "get_wind", "get_weather_now"])
def test_a_name_that_the_mask_changed_is_reported(kind, wanted):
    outcome = result(kind, rendered(kind, [(wanted, OSLO[0][1])]), rendered(kind, OSLO), tool_choice="required")
    [change] = outcome.tool_calls[0].changes
    assert (made(outcome), change) == (OSLO, Change("", "schema", wanted[: len(change.wanted)]))


@every_notation
def test_keys_and_punctuation_are_no_changes(kind):
    arguments = OSLO[0][1]
    for wanted in ({"place": "Oslo", "days": 10}, {"days": 10}, {"days": 10, "place": "Oslo"}):
        taken = dict(reversed(arguments.items())) if next(iter(wanted)) == "days" else arguments
        outcome = result(kind, *(rendered(kind, [("get_weather", each)]) for each in (wanted, taken)))
        assert (made(outcome), outcome.changes) == (OSLO, ())


def test_a_call_of_a_built_in_tool_is_not_turned_into_one_of_ours():
    reply = '<|channel|>analysis to=browser.search <|constrain|>json<|message|>{"query": "rain"}<|call|>'
    outcome = result("channels", reply)
    assert (outcome.text, outcome.tool_calls, outcome.valid) == (reply, [], False)
    assert "'browser.search'" in outcome.error


def test_a_preamble_joins_the_reasoning_where_the_template_refuses_both():
    header = "<|end|><|start|>assistant"
    reply = f"<|channel|>analysis<|message|>Hm.{header}<|channel|>commentary<|message|>Wait.{header}"
    outcome = result("channels", reply + rendered("channels", OSLO))
    assert (made(outcome), outcome.message["thinking"], outcome.reasoning) == (OSLO, "Hm.\n\nWait.", "Hm.")
    assert ChatFormat.of(vocabulary("channels")).probes().template.render([*ASK, outcome.message])


def test_named_ids_go_on_from_the_conversations():
    first = result("numbered", rendered("numbered", OSLO * 2))
    answers = [{"role": "tool", "tool_call_id": call.id, "content": "Rain."} for call in first.tool_calls]
    second = result("numbered", rendered("numbered", OSLO), messages=[*ASK, first.message, *answers, *ASK])
    assert [call.id for call in first.tool_calls + second.tool_calls] == [
        f"functions.get_weather:{n}" for n in range(3)
    ]


def test_a_bare_call_is_protected_with_no_tools_where_the_prompt_shows_some():
    words = vocabulary("bare")

    def zone(tools, text):
        reader = Prompt(words, words.encode(ChatFormat.of(words).render(ASK, tools, True))).reader()
        reader.feed(text.encode())
        return reader.zone

    for text in ('{"name": "get', '{"name": "get", "parameters": {"city": "New '):
        assert (zone(TOOLS, text), zone(None, text)) == (Zone.CODE, Zone.TEXT)
    assert zone(TOOLS, '{"name": "Ada", "life": "She ') == Zone.TEXT


@pytest.mark.parametrize("kind", ["hermes", "bare", "bare python", "channels"])
@both_markers
def test_a_schema_neither_causes_a_call_nor_prevents_one(kind, controls):
    header = "<|channel|>final<|message|>" * (kind == "channels")
    prose, call, document = header + "All done.", rendered(kind, OSLO), header + '{"sky": "blue"}'
    answered = result(kind, prose, call, document, schema=ANSWER, controls=controls, max_new_tokens=150)
    assert (answered.tool_calls, answered.valid) == ([], True)
    assert made(result(kind, call, prose, document, schema=ANSWER, controls=controls)) == OSLO


def test_nor_does_a_block_that_the_model_has_yet_to_write():
    call = "All done." + rendered("hermes", OSLO)
    outcome = result("hermes", "All done.", call, schema=ANSWER, schema_scope="block", max_new_tokens=150)
    assert (outcome.tool_calls, outcome.valid) == ([], True)


def test_a_marker_in_the_answers_document_opens_no_call():
    document = '{"sky": "<tool_call>"}'
    assert result("hermes", document, schema=ANSWER, controls=False).data == {"sky": "<tool_call>"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("chances", "calling", "likeliest"),
    [
        ([0.7, 0.1, 0.1, 0.1], 0.7, 0),
        ([0.3, 0.01, 0.5, 0.19], 0.3, 1),
        ([0.4, 0.01, 0.3, 0.29], 0.56, 0),  # at 0.4, the answer would be the likelier token
    ],
)
def test_a_call_keeps_its_probability_under_a_mask(chances, calling, likeliest, dtype):
    adjustment = Adjustment()
    adjustment.schema_mask, adjustment.call_openers = np.array([True, True, False, False]), np.array([0])
    [after] = adjust(torch.tensor([chances], dtype=dtype).log(), [adjustment])[0].softmax(1)
    assert (after[0].item(), after.argmax()) == (pytest.approx(calling, abs=0.01), likeliest)


def test_a_stop_text_inside_a_control_token_leaves_no_part_of_it():
    words = vocabulary("hermes", True)
    task = Task(eos_ids=frozenset([words.eos_id]), stop=("/tool",))
    start = Sequence(Rules.of(Policy(), words), Prompt(words, words.encode("Hi")), task)
    reply = Reply(start, words.spell("<tool_call>\n{}\n</tool_call>"), "caller", {})
    assert "".join(reply.before_stop().texts()) == "<tool_call>\n{}\n"
