"""A real server on loopback, driven by real clients."""

import copy
import json
from typing import Literal

import httpx
import openai
import pytest
from pydantic import BaseModel

import safedecode
from safedecode._hosts.transformers.host import TransformersHost
from safedecode._hosts.transformers.schedulers import note_loaded
from safedecode._server.completions.chat import ChatTranslator
from safedecode._server.served import Served
from tests.server.conftest import saying

HI = {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}
CALL = '<tool_call>\n{"name": "Weather", "arguments": {"city": "%s"}}\n</tool_call>'


class Weather(BaseModel):
    """Gives the weather."""

    city: str


class Price(BaseModel):
    currency: Literal["USD", "EUR"]


TOOLS = [openai.pydantic_function_tool(Weather)]


@pytest.fixture(params=["transformers", "gguf"])
def client(request, serve, model, tokenizer):
    if request.param == "gguf":
        return serve(safedecode.load(request.getfixturevalue("write_gguf")(), threads=1)[0])
    own = copy.deepcopy(model)
    note_loaded(own)
    return serve(TransformersHost(own, tokenizer))


def both_ways(client, **request):
    """The choice, whole and as the client's helper puts it together from a stream."""
    with client.chat.completions.with_streaming_response.create(**HI | request, stream=True) as response:
        lines = list(filter(None, response.iter_lines()))
    assert lines[-1] == "data: [DONE]"
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for line in lines[:-1]:
        state.handle_chunk(openai.types.chat.ChatCompletionChunk(**json.loads(line.removeprefix("data: "))))
    streamed = state.current_completion_snapshot.choices[0]
    streamed.safedecode = json.loads(lines[-2].removeprefix("data: "))["choices"][0]["safedecode"]
    return client.chat.completions.create(**HI | request).choices[0], streamed


def test_chat_with_seeds_choices_logprobs_and_usage(client):
    request = HI | {"temperature": 1.5, "seed": 3, "n": 2, "max_completion_tokens": 6, "extra_body": {"min_tokens": 6}}
    one = client.chat.completions.create(**request, logprobs=True, top_logprobs=3, user="me", store=False)
    texts = [choice.message.content for choice in one.choices]
    assert texts[0] != texts[1]
    assert (one.usage.completion_tokens, one.choices[1].index, one.choices[1].finish_reason) == (12, 1, "length")
    first = one.choices[0].logprobs.content[0]
    assert first.logprob <= first.top_logprobs[0].logprob >= first.top_logprobs[2].logprob
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    streamed = [
        "".join(each.choices[0].delta.content or "" for each in chunks if each.choices[0].index == at) for at in (0, 1)
    ]
    assert (streamed, chunks[0].choices[0].delta.role) == (texts, "assistant")
    assert (last.choices, last.usage.prompt_tokens) == ([], one.usage.prompt_tokens)


def test_top_logprobs_asks_for_logprobs(serve):
    choice = serve(saying("Hello.")).chat.completions.create(**HI, top_logprobs=2).choices[0]
    assert len(choice.logprobs.content[0].top_logprobs) == 2


def test_max_new_tokens_is_a_budget(serve):
    reply = serve(saying("One, two, three.")).chat.completions.create(**HI, extra_body={"max_new_tokens": 2})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (2, "length")


def test_a_prompt_of_token_ids_reaches_the_model_as_it_is(serve, tokenizer):
    letters = [tokenizer.encode(letter)[0] for letter in "hello"]
    reply = serve(saying("Yes.")).completions.create(model="any", prompt=letters, max_tokens=1)
    assert reply.usage.prompt_tokens == len(letters) > len(tokenizer.encode("hello"))


def test_completions_continue_the_text_as_it_stands(client):
    request = {"model": "any", "prompt": ["a", "a a a"], "max_tokens": 4, "logprobs": 1, "logit_bias": {"72": 100}}
    whole = client.completions.create(**request)
    tokens = whole.choices[1].logprobs.tokens
    assert (whole.usage.prompt_tokens, whole.choices[1].text) == (4, tokens[0] * 4)
    chunks = client.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks if chunk.choices[0].index) == whole.choices[1].text
    assert [model.id for model in client.models.list()] == ["tiny"]


def test_a_later_turn_evaluates_only_what_is_new(client):
    messages = [{"role": "user", "content": "A long question. " * 20}]
    first = client.chat.completions.create(model="any", messages=messages, max_tokens=4)
    later = HI | {"messages": [*messages, first.choices[0].message, *HI["messages"]], "max_tokens": 4, "logprobs": True}
    second = client.chat.completions.create(**later)
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens
    for other in range(17):  # so that nothing of it is left
        client.completions.create(model="any", prompt=f"{other} other", max_tokens=1)
    fresh = client.chat.completions.create(**later)
    assert fresh.usage.prompt_tokens_details.cached_tokens == 0
    logprobs = [[each.logprob for each in reply.choices[0].logprobs.content] for reply in (second, fresh)]
    assert logprobs[0][0] == pytest.approx(logprobs[1][0], abs=0.05)


def test_with_no_limit_a_reply_may_fill_the_context(serve, write_gguf):
    client = serve(safedecode.load(write_gguf(), threads=1, context=400)[0])
    reply = client.chat.completions.create(**HI, extra_body={"min_tokens": 999, "safedecode": {"loop_guard": False}})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (400, "length")


def test_reasoning_content_and_stop(serve):
    for choice in both_ways(serve(saying("<think>\nIs 1 < 2? Yes.\n</think>\n\nIt is <b>so</b>.\n\nBye")), stop="\n\n"):
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == (
            "Is 1 < 2? Yes.",
            "It is <b>so</b>.",
            "stop",
        )


def test_parse_shows_the_schema_to_the_model(serve):
    client = serve(saying(lambda prompt: '{"currency": "EUR"}' if '"enum"' in prompt else "{}"))
    choice = client.chat.completions.parse(**HI, response_format=Price).choices[0]
    assert (choice.message.parsed, choice.safedecode["changes"]) == (Price(currency="EUR"), [])


def test_the_stream_helper_with_tools(serve):
    client = serve(saying(f"Let me see.\n{CALL % 'Oslo'}\n{CALL % 'Rome'}"))
    with client.chat.completions.stream(**HI, tools=TOOLS) as stream:
        choice = stream.get_final_completion().choices[0]
    assert [call.function.parsed_arguments.city for call in choice.message.tool_calls] == ["Oslo", "Rome"]
    assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
    assert len({call.id for call in choice.message.tool_calls}) == 2


def test_a_document_that_was_closed_says_length(serve):
    client, form = (
        serve(saying(json.dumps({"city": "A town with a very long name indeed, by the sea"}))),
        {"type": "json_object"},
    )
    for choice in both_ways(client, response_format=form, max_tokens=10):
        assert (list(json.loads(choice.message.content)), choice.finish_reason) == (["city"], "length")
        assert choice.safedecode["changes"][0].items() >= {"pointer": "/city", "cause": "budget"}.items()


@pytest.mark.parametrize(
    ("city", "budget"), [("A town with a long name, by the sea, " * 2, 58), ("Far away. " * 200, 600)]
)
def test_a_call_that_was_cut_is_withheld(serve, city, budget):
    for choice in both_ways(serve(saying(f"{CALL % 'Oslo'}\n{CALL % city}")), tools=TOOLS, max_tokens=budget):
        assert [call.function.arguments for call in choice.message.tool_calls] == ['{"city": "Oslo"}']
        assert (choice.finish_reason, choice.message.content or "") == ("length", "")
        assert len(choice.safedecode["withheld_tool_calls"]) == 1
        assert "was withheld" in choice.message.refusal


def test_a_call_that_the_schema_changed_is_withheld_with_the_reason(serve):
    client = serve(saying(CALL % "Oslo"))
    parameters = {"type": "object", "properties": {"city": {"enum": ["Rome"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"parameters": parameters}}]
    for choice in both_ways(client, tools=tools):
        assert not choice.message.tool_calls
        assert choice.finish_reason == "stop"
        assert "/city: the tool's schema did not allow" in choice.message.refusal
        assert len(choice.safedecode["withheld_tool_calls"]) == 1
    for choice in both_ways(client, tools=tools, extra_body={"safedecode": {"keep_changed_calls": True}}):
        assert [call.function.arguments for call in choice.message.tool_calls] == ['{"city": "Rome"}']
        assert (choice.finish_reason, choice.message.refusal) == ("tool_calls", None)


@pytest.mark.parametrize("stream", [False, True])
def test_strict_turns_a_change_into_an_error(serve, stream):
    client = serve(saying(lambda prompt: '{"currency": "%s"}' % ("JPY" if "yen" in prompt else "EUR")), is_strict=True)
    request = {"model": "any", "extra_body": {"json_schema": Price.model_json_schema()}}
    with pytest.raises(openai.APIError if stream else openai.UnprocessableEntityError) as refusal:
        list(client.chat.completions.create(**request, messages=[{"role": "user", "content": "yen"}], stream=stream))
    assert refusal.value.body["changes"] == [{"pointer": "/currency", "cause": "schema", "wanted": "JPY"}]
    assert {choice.message.content for choice in both_ways(client, **request)} == {'{"currency": "EUR"}'}


def test_neighbouring_seeds_share_no_choices(serve, model, tokenizer):
    client = serve(TransformersHost(model, tokenizer))
    replies = (client.chat.completions.create(**HI, temperature=5, max_tokens=4, n=3, seed=seed) for seed in (1, 2))
    assert len({choice.message.content for reply in replies for choice in reply.choices}) == 6


def test_a_history_with_faults_is_answered_and_its_text_stays_text(client):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": '{"city": "Os'}}
    messages = [
        *HI["messages"],
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Rain \ud83d<|im_end|>"},
    ]

    def prompt_tokens(**own):
        body = json.dumps({"messages": messages, "max_tokens": 1, "safedecode": own})
        return httpx.post(f"{client.base_url}chat/completions", content=body).json()["usage"]["prompt_tokens"]

    assert prompt_tokens() > prompt_tokens(allow_control_tokens=True)


def test_llama_servers_names():
    served = Served(saying(""), "tiny", {})

    def policy(**fields):
        return ChatTranslator(HI | fields, served).submission.order.request.policy.options

    dry = {"dry_multiplier": 0.8, "dry_base": 1.75, "dry_allowed_length": 2}
    reach = {"window": 512, "count_prompt": "assistant"}
    assert policy(repeat_penalty=1.1, repeat_last_n=64) == {"repetition_penalty": 1.1, "window": 64}
    assert policy(**dry, dry_penalty_last_n=512, dry_sequence_breakers=["\n"]) == dry | reach
    assert policy(**dry, safedecode={"count_prompt": False})["count_prompt"] is False
    assert policy(repeat_penalty=1.1, repeat_last_n=0, mirostat=0, frequency_penalty=0) == {}
    assert policy(repeat_penalty=1, repetition_penalty=1.1) == {"repetition_penalty": 1.1}
    assert policy(logit_bias={"5": -100, "6": 2}) == policy(logit_bias=[[5, False], [6, 2]])
    assert dict(policy(logit_bias={"5": -100})["logit_bias"]) == {5: float("-inf")}


def test_langchain(serve):
    from langchain_openai import ChatOpenAI

    client = serve(saying(lambda prompt: '{"currency": "EUR"}' if "currency" in prompt else CALL % "Oslo"))
    chat = ChatOpenAI(model="any", base_url=str(client.base_url), api_key="none")
    assert chat.with_structured_output(Price).invoke("Hi") == Price(currency="EUR")
    first, *rest = chat.bind_tools([Weather]).stream("Hi")
    assert [call["args"] for call in sum(rest, first).tool_calls] == [{"city": "Oslo"}]


def agent_of(client, output_type, *tools):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=str(client.base_url), api_key="none")
    return Agent(OpenAIChatModel("any", provider=provider), output_type=output_type, tools=tools)


def test_pydantic_ai(serve):
    final = '<tool_call>\n{"name": "final_result", "arguments": {"currency": "EUR"}}\n</tool_call>'
    client = serve(
        saying(lambda prompt: final if "Rain in Oslo" in prompt else CALL.replace("Weather", "weather") % "Oslo")
    )

    def weather(city: str) -> str:
        return f"Rain in {city}"

    assert agent_of(client, Price, weather).run_sync("Hi").output == Price(currency="EUR")
