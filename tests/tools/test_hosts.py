"""Tools through the public API, with a tiny model that follows a script where it can."""

import copy
import functools
import pickle
import re

import pytest
import torch
from transformers import AutoTokenizer

import safedecode
from harness.calling import result_of, scripted
from safedecode import BudgetWarning, LoopWarning, SchemaError, SchemaWarning, ToolCall
from tests.support import ROOT, SMOLLM2, STRONG, encode, load_tokenizer, tiny_llama
from tests.tools.templates import TEMPLATES, vocabulary
from tests.tools.test_guide import OSLO, TOOLS, rendered
from tests.tools.test_repeats import history

ASK = [{"role": "user", "content": "Weather?"}]
CALL = rendered("hermes", OSLO)


@functools.cache
def tokenizer():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left", eos_token="<|stop|>")
    tokenizer.add_tokens(["<|go|>", "<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.chat_template = TEMPLATES["hermes"]
    return tokenizer


@functools.cache
def model():
    return tiny_llama(tokenizer())


def script(reply):
    """Prefers the reply's tokens, and once it has been put off them, to close whatever is open."""
    wanted, header = [*encode(tokenizer(), reply), tokenizer().eos_token_id], encode(tokenizer(), "<|go|>assistant\n")
    ways_out = [tokenizer().eos_token_id, *(encode(tokenizer(), text)[0] for text in ("</tool_call>", "}", '"', "1"))]

    def prefer(ids, scores):
        scores = scores / 100
        scores[:, ways_out] += torch.linspace(5, 3, len(ways_out))
        for row, tokens in enumerate(ids.tolist()):
            written = tokens[len(tokens) - tokens[::-1].index(header[0]) - 1 + len(header) :]
            if written == wanted[: len(written)] and written != wanted:
                scores[row, wanted[len(written)]] = 12
        return scores

    prefer.stateless = True
    return [prefer]


def generate(reply, prompt=ASK, **options):
    options = {"tools": TOOLS, "max_new_tokens": 120, **options}
    return safedecode.generate(model(), tokenizer(), prompt, logits_processor=script(reply), **options)


def test_a_result_has_the_calls_the_reasoning_and_a_message_that_renders():
    reply = f"<think>Look it up.</think>One moment.{CALL}\n{CALL}"
    result = generate(reply)
    assert (result.text, result.valid, result.finish_reason) == (reply, True, "stop")
    assert (result.tool_calls, result.reasoning) == ([ToolCall(*OSLO[0])] * 2, "Look it up.")
    assert reply + "<|stop|>" in tokenizer().apply_chat_template([*ASK, result.message], tokenize=False)


@pytest.mark.parametrize("reply", ["Sunny.", "I write `<tool_call>` first, and then the call."])
def test_a_plain_answer_is_the_messages_content(reply):
    result = generate(reply)
    assert (result.tool_calls, result.valid, result.finish_reason) == ([], None, "stop")
    assert result.message == {"role": "assistant", "content": reply}


def test_a_response_format_of_text_is_no_schema():
    for options in ({"response_format": {"type": "text"}}, {"schema": {"response_format": {"type": "text"}}}):
        assert generate("Sunny.", **options).text == "Sunny."
    assert generate('{"sky": "blue"}', response_format={"type": "json_object"}).data == {"sky": "blue"}


def test_arguments_are_never_penalised():
    calls = [("get_weather", {"city": "river stone, river stone and rose", "days": 1})] * 2
    reply = "The river, the stone, the rose. " + rendered("hermes", calls)
    processor = safedecode.SafeLogitsProcessor(tokenizer(), tools=TOOLS, **STRONG)
    prompt = encode(tokenizer(), tokenizer().apply_chat_template(ASK, add_generation_prompt=True, tokenize=False))
    row, scores = torch.tensor([prompt + encode(tokenizer(), reply)]), torch.ones(1, len(tokenizer()))
    assert {processor(row[:, :at], scores)[0, row[0, at]].item() for at in range(len(prompt), row.shape[1])} == {1}


def test_a_call_that_the_budget_closed_says_so():
    reply = rendered(
        "hermes", [("get_weather", {"days": 1, "city": "Llanfairpwllgwyngyll, on the island of Anglesey"})]
    )
    budget = len(encode(tokenizer(), reply)) - 5
    result = generate(reply, max_new_tokens=budget)
    assert (result.valid, result.finish_reason) == (True, "closed")
    assert result.forced == ["/0/arguments/city", "/0/arguments"]  # it might also have had the optional ones
    assert result.withheld_tool_calls[0].forced == ["/city", ""]
    assert (result.tool_calls, result.message) == ([], {"role": "assistant", "content": ""})
    with pytest.raises(SchemaError, match="did not fit"):
        generate(reply, max_new_tokens=budget, on_budget="raise")
    cut = generate(reply, max_new_tokens=budget, on_budget="cut")
    assert (cut.tool_calls, cut.valid, cut.finish_reason) == ([], False, "length")

    inputs = tokenizer().apply_chat_template(ASK, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    processor = safedecode.SafeLogitsProcessor(tokenizer(), tools=TOOLS, max_new_tokens=budget)
    with pytest.warns(BudgetWarning, match="/0/arguments/city"):
        model().generate(**inputs, logits_processor=[*script(reply), processor], max_new_tokens=budget)


def test_a_bare_processor_warns_of_each_call_that_was_changed_and_of_no_other():
    calls = [("get_weather", {"days": days, "city": "Oslo"}) for days in (5, 1, 5)]
    prompt = encode(tokenizer(), tokenizer().apply_chat_template(ASK, add_generation_prompt=True, tokenize=False))
    row = torch.tensor([prompt + encode(tokenizer(), rendered("hermes", calls) + "\n")])
    (five,), (zero,) = encode(tokenizer(), "5"), encode(tokenizer(), "0")
    processor = safedecode.SafeLogitsProcessor(tokenizer(), tools=TOOLS)

    def step(at):
        scores = torch.zeros(1, len(tokenizer()))
        scores[0, zero if row[0, at - 1] == five else row[0, at]] = 30  # it wants 50 days, and 10 is the most
        processor(row[:, :at], scores)

    with pytest.warns(SchemaWarning) as caught:
        list(map(step, range(len(prompt), row.shape[1])))
    first, third = "/0/arguments/days", "/2/arguments/days"
    assert [each.message.pointers for each in caught] == [[first], [first, third]]


@pytest.mark.parametrize(
    "decoding", [{"num_beams": 3}, {"do_sample": True, "seed": 1}, {"prompt_lookup_num_tokens": 3}]
)
def test_a_random_model_makes_valid_calls_however_it_decodes(decoding):
    prompts = [ASK, [{"role": "user", "content": "And in the mountains, next week?"}]]
    prompts = prompts[: 1 if "prompt_lookup_num_tokens" in decoding else 2]
    options = {"tools": TOOLS, "tool_choice": "get_weather", "max_new_tokens": 40, **decoding}
    options["keep_changed_calls"] = True
    for result in safedecode.generate(model(), tokenizer(), prompts, **options):
        assert result.valid, result
        assert 1 <= result.tool_calls[0].arguments["days"] <= 10


def test_a_stream_has_each_call_as_it_completes():
    options = {"tools": TOOLS, "logits_processor": script(f"{CALL}\n{CALL}"), "max_new_tokens": 120}
    text, seen = "", {}
    for event in safedecode.stream(model(), tokenizer(), ASK, **options):
        text += event.text
        seen.setdefault(len(event.tool_calls), text)
    assert seen[1] == CALL


@pytest.mark.parametrize(
    ("options", "offered", "withheld"), [({}, [1], [5]), ({"keep_changed_calls": True}, [1, 5], [])]
)
def test_a_call_that_the_schema_changed_is_offered_only_on_request(options, offered, withheld):
    reply = rendered("hermes", [("get_weather", {"city": "Oslo", "days": days}) for days in (1, 50)])
    way = {"tools": TOOLS, "logits_processor": script(reply), "max_new_tokens": 120, **options}
    events = list(safedecode.stream(model(), tokenizer(), ASK, **way))
    streamed = [call for event in events for call in event.tool_calls]
    for result in (events[-1].result, safedecode.generate(model(), tokenizer(), ASK, **way)):
        assert result.tool_calls == streamed
        assert [call.arguments["days"] for call in result.tool_calls] == offered
        assert [call.arguments["days"] for call in result.withheld_tool_calls] == withheld
        assert [entry["function"]["arguments"]["days"] for entry in result.message["tool_calls"]] == offered
        assert result.forced == ["/1/arguments/days"]


@pytest.mark.parametrize("option", ["keep_changed_calls", "allow_control_tokens"])
def test_what_token_ids_alone_cannot_give_is_refused(option):
    with pytest.raises(safedecode.PolicyError, match=f"{option}=False"):
        safedecode.SafeLogitsProcessor(tokenizer(), tools=TOOLS, **{option: False})


def test_a_loop_in_an_argument_is_rewound_and_listed():
    reply = rendered("hermes", [("get_weather", {"days": 1, "city": "Oslo is cold and wet. " * 60})])
    result = generate(reply, max_new_tokens=420)
    assert result.discarded
    assert (result.valid, result.finish_reason, result.withheld_tool_calls[0].forced) == (True, "closed", ["/city"])


def test_the_argument_after_a_loop_is_the_models_own():
    cities = ["Oslo is cold and wet." + " It is cold and wet." * count for count in range(40, 0, -1)]
    replies = [rendered("hermes", [("get_weather", {"city": city, "days": 1})]) for city in cities]
    words = vocabulary("hermes")
    result = result_of(words, ASK, scripted(words, *replies, lead=5), tools=TOOLS, loop_exit="close")
    assert result.withheld_tool_calls[0].forced == ["/city"]


def test_a_loop_in_an_array_parameter_leaves_only_the_models_own_items():
    reply = rendered(
        "xml", [("get_weather", {"days": 1, "city": "Oslo", "tags": ["sea", "sun", *["cold wind"] * 150]})]
    )
    xml = copy.deepcopy(tokenizer())
    xml.chat_template = TEMPLATES["xml"]
    result = safedecode.generate(model(), xml, ASK, tools=TOOLS, logits_processor=script(reply), max_new_tokens=600)
    [call] = result.withheld_tool_calls
    assert result.discarded
    assert (set(call.arguments["tags"]), call.forced[-1]) == ({"sea", "sun", "cold wind"}, "/tags")


@pytest.mark.filterwarnings("ignore:row 0 was overruled")
def test_a_wrapped_model_with_tools_pickles():
    wrapped = safedecode.wrap(model(), tokenizer(), tools=TOOLS)
    inputs = tokenizer().apply_chat_template(ASK, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    options = {"logits_processor": script(CALL.replace("10", "50")), "max_new_tokens": 60}
    wrapped.generate(**inputs, **options)
    ids = pickle.loads(pickle.dumps(wrapped)).generate(**inputs, **options)
    assert '"days": 5}' in tokenizer().decode(ids[0])


def test_a_template_with_no_tool_support_is_refused_before_generating():
    plain = load_tokenizer("smollm2")
    with pytest.raises(SchemaError, match="tool support"):
        safedecode.generate(model(), plain, ASK, tools=TOOLS)
    with pytest.raises(SchemaError, match="tool support"):
        safedecode.SafeLogitsProcessor(plain, tools=TOOLS)


def test_the_agent_preset_only_discourages_a_repeated_call():
    call = ("get_weather", {"days": 1, "city": "Oslo"})
    messages, reply = history([(call, "no data")] * 3), rendered("hermes", [call])
    assert [(each, each.repeats) for each in generate(reply, messages).tool_calls] == [(ToolCall(*call), 3)]
    result = generate(reply, messages, policy="agent")
    assert (result.tool_calls, result.forced, len(result.loops)) == ([], [], 1)

    inputs = tokenizer().apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    processor = safedecode.SafeLogitsProcessor(tokenizer(), "agent")
    with pytest.warns(LoopWarning):
        model().generate(**inputs, logits_processor=[*script(reply), processor], max_new_tokens=40)


def test_the_manuals_loop_is_that_of_the_example_which_is_run():
    excerpt = re.search(r"```py\n(.*?)```", (ROOT / "docs/tools.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    example = (ROOT / "examples/agent.py").read_text(encoding="utf-8")
    assert [block for block in excerpt.split("\n\n\n") if block not in example] == []
