"""Messages as OpenAI-style clients hold them."""

import json
import time
import timeit

import pytest
from openai.types.chat import ChatCompletionMessage

from safedecode import SafeDecodeError
from safedecode._chat import is_message, normalize_messages
from safedecode._chat.template import render_prompt
from safedecode._vocabulary import Vocabulary
from tests.chat.families import FAMILIES, tokenizer_with
from tests.tools.templates import BOUND, TEMPLATES

ASK = {"role": "user", "content": "Weather?"}
ARGUMENTS = {"city": "Oslo"}


def exchange(id_="call_Zx81kQ0aa7", arguments=ARGUMENTS, **fields):
    call = {"id": id_, "type": "function", "function": {"name": "look", "arguments": arguments}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call], **fields},
        {"role": "tool", "tool_call_id": id_, "content": "Rain."},
    ]


def prompt(template, messages):
    tokenizer = tokenizer_with(template)
    messages = normalize_messages(messages, Vocabulary.of(tokenizer))
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize("kind", BOUND)
def test_a_clients_messages_render_as_the_usual_ones_do(kind):
    usual = prompt(BOUND[kind], [ASK, *exchange(reasoning_content="Hm.")])
    assert usual.count("Oslo") == usual.count("Hm.") == 1
    assert '\\"' not in usual
    call, result = exchange(arguments=json.dumps(ARGUMENTS), content=None, reasoning="Hm.")
    in_parts = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in (ASK, result)]
    as_object = ChatCompletionMessage(**call)
    for message in (call, as_object, as_object.model_dump(), {**call, "tool_calls": as_object.tool_calls}):
        assert is_message(message)
        assert prompt(BOUND[kind], [in_parts[0], message, in_parts[1]]) == usual


def test_the_callers_messages_are_not_changed():
    messages = [ASK, *exchange(arguments=json.dumps(ARGUMENTS))]
    before = json.dumps(messages)
    prompt(BOUND["array"], messages)
    assert json.dumps(messages) == before


def test_named_ids_are_counted_across_the_conversation():
    vocabulary = Vocabulary.of(tokenizer_with(BOUND["numbered"]))
    messages = normalize_messages([ASK, *exchange("a"), ASK, *exchange("b")], vocabulary)
    assert [each["tool_call_id"] for each in messages[2::3]] == ["functions.look:0", "functions.look:1"]
    assert messages[4]["tool_calls"][0]["id"] == "functions.look:1"


def test_text_parts_are_joined_and_pictures_pass_through():
    texts, picture = [{"type": "text", "text": text} for text in "ab"], {"type": "image", "image": object()}
    assert normalize_messages([{"role": "user", "content": texts}], None)[0]["content"] == "a\nb"
    assert normalize_messages([{"role": "user", "content": [picture, *texts]}], None)[0]["content"] == [picture, *texts]


def test_a_template_that_takes_only_parts_gets_them():
    template = "{% for m in messages %}<{{ m.role }}>{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    assert prompt(template, [ASK]) == "<user>Weather?"


def test_reasoning_goes_into_a_part_where_the_template_reads_it_there():
    template = (
        "{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}"
        "{% endfor %}{% endif %}{% endfor %}"
    )
    answer = {"role": "assistant", "content": "Rain.", "reasoning_content": "Hm."}
    assert "<assistant>[THINK]Hm.[/THINK]Rain." in prompt(template, [ASK, answer, ASK])


def test_a_developer_is_the_system_unless_the_template_knows_better():
    messages = [{"role": "developer", "content": "Be brief."}, ASK]
    assert prompt(FAMILIES["qwen"].template, messages).startswith("<|im_start|>system\nBe brief.")
    knowing = "{% for m in messages %}{{ 'D' if m.role == 'developer' else m.role }}:{{ m.content }} {% endfor %}"
    assert prompt(knowing, messages) == "D:Be brief. user:Weather? "


def test_instructions_that_a_template_would_pass_over_are_moved():
    template = (
        "{% for m in messages %}{% if m.role != 'system' or loop.first %}"
        "<{{ m.role }}>{{ m.content }}{% endif %}{% endfor %}"
    )
    one, two, three = ({"role": "system", "content": text} for text in "123")
    messages = [one, {**two, "role": "developer"}, ASK, {"role": "assistant", "content": "Rain."}, three, ASK]
    assert prompt(template, messages) == "<system>1\n\n2<user>Weather?<assistant>Rain.<user>3\n\nWeather?"
    assert prompt(FAMILIES["phi"]._replace(system="").template, [one, ASK]).startswith("<|user|>\n1\n\nWeather?")


def test_so_is_one_that_it_shows_only_before_a_last_turn_of_the_users():
    template = (
        "{% for m in messages if m.role != 'system' %}<{{ m.role }}>"
        "{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content }}{% endfor %}"
    )
    assert (
        prompt(template, [{"role": "system", "content": "1"}, ASK, exchange()[1]]) == "<user>1\n\nWeather?<tool>Rain."
    )


def test_a_message_that_would_vanish_is_refused():
    with pytest.raises(SafeDecodeError, match="leaves out a message with the role 'critic'"):
        prompt(FAMILIES["qwen"].template, [{"role": "critic", "content": "No."}, ASK])
    with pytest.raises(SafeDecodeError, match="leaves out a message with the role 'tool'"):
        prompt(FAMILIES["phi"].template, [ASK, exchange()[1]])
    last_call_only = TEMPLATES["hermes"].replace("in messages", "in messages[-2:]")
    with pytest.raises(SafeDecodeError, match="leaves out a tool call"):
        prompt(last_call_only, [*exchange("a"), *exchange("b")])


def test_calls_get_a_turn_each_where_the_template_shows_only_one():
    oslo, rain = exchange("a")
    rome, sun = exchange("b", {"city": "Rome"})
    sun["content"] = "Sun."
    both = oslo | {"tool_calls": oslo["tool_calls"] + rome["tool_calls"]}
    template = TEMPLATES["channels"]
    assert prompt(template, [ASK, both, sun, rain]) == prompt(template, [ASK, rome, sun, oslo, rain])
    assert prompt(template, [ASK, both, rain]) == prompt(template, [ASK, rome, oslo, rain])


def test_a_history_that_the_template_shortens_is_warned_of():
    with pytest.warns(UserWarning, match="leaves out a message with the role 'user'"):
        assert prompt("{{ messages[-1].content }}", [{"role": "user", "content": "Hello."}, ASK]) == "Weather?"


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        ({"content": "Hi."}, "needs a 'role' and a 'content'"),
        ({"role": "user", "content": None}, "needs a 'role' and a 'content'"),
        ({"role": "user", "content": [{"type": "text"}]}, "needs a string under 'text'"),
        ({"role": "assistant", "tool_calls": [{"id": "a"}]}, "needs a 'function' with a 'name'"),
        ({"role": "assistant", "tool_calls": "look"}, "must be a list"),
    ],
)
def test_a_bad_message_is_named(message, complaint):
    with pytest.raises(SafeDecodeError, match=complaint):
        normalize_messages([ASK, message, ASK], None)


def test_a_template_may_change_lists_but_not_the_callers():
    source = "{% set seen = [] %}{% set _ = seen.append(messages.pop().content) %}{{ seen[0] }} {{ tools.pop() }}"
    messages, tools = [ASK], ["look"]
    assert render_prompt(source, messages, tools=tools) == "Weather? look"
    assert (messages, tools) == ([ASK], ["look"])


@pytest.mark.parametrize("arguments", ['{"city": "Os', "[1]", '"Oslo"', [1]])
def test_arguments_that_are_no_json_object_are_shown_as_such(arguments):
    shown = prompt(BOUND["hermes"], [ASK, *exchange(arguments=arguments)])
    assert json.dumps({"invalid_json": arguments}) in shown


def test_half_a_surrogate_pair_becomes_the_replacement_character():
    call, result = exchange(arguments='{"city": "Oslo \\ud83d"}')
    shown = prompt(BOUND["hermes"], [ASK, call, result | {"content": "Rain \ud83d\ude00 \ud83d"}])
    assert "Oslo \ufffd" in shown
    assert "Rain \U0001f600 \ufffd" in shown


# As Mistral's do, it counts neither calls nor their results as turns.
ALTERNATING = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) or not m.content %}{{ raise_exception('alternate') }}"
    "{% endif %}{% endfor %}" + FAMILIES["mistral"].template
)


def said(roles):
    names = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": names[role], "content": str(at)} for at, role in enumerate(roles)]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (said("suu"), "[SYSTEM_PROMPT]0[/SYSTEM_PROMPT][INST]1\n\n2[/INST]"),
        (said("uaau"), "[INST]0[/INST]1\n\n2</s>[INST]3[/INST]"),
        (said("au"), "[INST]...[/INST]0</s>[INST]1[/INST]"),
        ([ASK, {"role": "assistant", "content": ""}, ASK], "[INST]Weather?\n\nWeather?[/INST]"),
        ([ASK, {"role": "assistant", "content": None}, ASK], "[INST]Weather?\n\nWeather?[/INST]"),
        ([ASK, *exchange(), ASK], "Rain.[/TOOL_RESULTS]...</s>[INST]Weather?[/INST]"),
    ],
)
def test_turns_are_made_to_alternate_where_the_template_demands_it(messages, expected):
    assert prompt(ALTERNATING, messages).endswith(expected)


def test_turns_stay_apart_where_the_template_takes_them():
    assert prompt(FAMILIES["mistral"].template, said("uu")) == "<s>[INST]0[/INST][INST]1[/INST]"


def test_the_time_for_a_conversation_grows_with_its_length_and_no_faster():
    vocabulary = Vocabulary.of(tokenizer_with(FAMILIES["qwen"].template))

    def seconds(pairs):
        messages = said("ua" * pairs + "u")
        return min(
            timeit.repeat(lambda: normalize_messages(messages, vocabulary), timer=time.process_time, number=1, repeat=2)
        )

    assert seconds(10_000) < 40 * seconds(500)
