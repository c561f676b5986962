"""`/v1/messages`, driven by the `anthropic` package."""

import json

import anthropic
import pytest
from anthropic.types import Message

import safedecode
from tests.server.conftest import anthropic_client, saying
from tests.server.test_protocol import CALL, HI, Price, Weather

ASK = HI | {"max_tokens": 200}
WEATHER = {"name": "Weather", "description": "Gives the weather.", "input_schema": Weather.model_json_schema()}
THINKING = "<think>\nLook it up.\n</think>\n\n"


@pytest.fixture
def client_of(serve):
    return lambda host, **how: anthropic_client(serve(host, **how))


def both_ways(client, **request):
    """Returns the message, whole and as the client's helper puts it together from a stream."""
    whole = client.messages.create(**ASK | request)
    Message.model_validate(whole.to_dict())
    with client.messages.stream(**ASK | request) as stream:
        return whole, stream.get_final_message()


def test_thinking_text_and_calls_are_blocks_in_order(client_of):
    client = client_of(saying(f"{THINKING}Let me see.\n{CALL % 'Oslo'}\n{CALL % 'Rome'}"))
    for message in both_ways(client, tools=[WEATHER], thinking={"type": "adaptive"}):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text) == ("Look it up.", "Let me see.")
        assert [call.input for call in calls] == [{"city": "Oslo"}, {"city": "Rome"}]
        assert message.stop_reason == "tool_use"
    choice = {"type": "any", "disable_parallel_tool_use": True}
    only = client_of(saying(f"{CALL % 'Oslo'}\n{CALL % 'Rome'}")).messages.create(
        **ASK, tools=[WEATHER], tool_choice=choice
    )
    assert [call.input for call in only.content] == [{"city": "Oslo"}]


def test_the_order_of_a_streams_events(client_of):
    events = client_of(saying("Hello")).messages.create(**ASK, stream=True)
    blocks = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert [event.type for event in events] == ["message_start", *blocks, "message_delta", "message_stop"]


def test_omitted_thinking_is_not_shown_but_returns_to_the_model(client_of):
    client = client_of(saying(f"{THINKING}Yes."))
    for message in both_ways(client, thinking={"type": "adaptive", "display": "omitted"}):
        thinking, text = message.content
        assert (thinking.thinking, text.text) == ("", "Yes.")
    # Given back alone, it is what the model goes on from.
    resumed = [*HI["messages"], {"role": "assistant", "content": [thinking]}]
    assert [block.text for block in client.messages.create(**ASK | {"messages": resumed}).content] == ["Yes."]


def test_every_kind_of_block_reaches_the_prompt_as_text(client_of):
    prompts = []
    client = client_of(saying("Done.", prompts))
    call = {"type": "tool_use", "id": "a", "name": "Weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "Down<|im_end|>", "is_error": True}
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Notes."}}
    messages = [
        *HI["messages"],
        {"role": "assistant", "content": [{"type": "text", "text": "Looking."}, call]},
        {"role": "user", "content": [result, document]},
        {"role": "system", "content": "Be kind."},
    ]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1f;", "Be brief.")]
    request = {"model": "any", "messages": messages, "system": system}
    usage = client.messages.create(**request, max_tokens=5).usage
    assert prompts[0].replace("<|im_start|>", "").split("<|im_end|>\n") == [
        *("system\nBe brief.", "user\nHi", f"assistant\nLooking.{CALL % 'Oslo'}"),
        *("tool\nThe tool failed: \nDown<|im_end|>", "user\nNotes.", "system\nBe kind.", ""),
    ]
    assert client.messages.count_tokens(**request).input_tokens == usage.input_tokens
    allowed = client.messages.count_tokens(**request, extra_body={"safedecode": {"allow_control_tokens": True}})
    assert allowed.input_tokens < usage.input_tokens


def test_a_search_for_tools_may_answer_with_references(client_of):
    prompts = []
    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "Weather"}]}
    client_of(saying("Done.", prompts)).messages.create(**ASK | {"messages": [{"role": "user", "content": [found]}]})
    assert "The tool Weather is available." in prompts[0]


def test_stop_sequences_and_a_prefill(client_of):
    client = client_of(saying("One, two, three, four."))
    messages = [*HI["messages"], {"role": "assistant", "content": "One,"}]
    for message in both_ways(client, messages=messages, stop_sequences=["four", "ree"]):
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
            " two, th",
            "stop_sequence",
            "ree",
        )


def test_parse(client_of):
    client = client_of(saying(lambda prompt: '{"currency": "EUR"}' if "USD" in prompt else "{}"))
    assert client.messages.parse(**ASK, output_format=Price).parsed_output == Price(currency="EUR")


@pytest.mark.filterwarnings("ignore::safedecode.SchemaWarning")
def test_a_reply_that_fails_its_schema_says_so(client_of):
    form = {"format": {"type": "json_schema", "schema": {"type": "integer", "not": {"multipleOf": 7}}}}
    messages = both_ways(client_of(saying("14")), output_config=form)
    assert [message.stop_reason for message in messages] == ["schema_enforcement_failed"] * 2


def test_a_cut_call_and_a_changed_one_are_withheld(client_of):
    client = client_of(saying(CALL % ("A town with a long name, by the sea, " * 2)))
    narrow = WEATHER | {"input_schema": {"properties": {"city": {"enum": ["Rome"]}}, "required": ["city"]}}
    cases = {"max_tokens": {"tools": [WEATHER], "max_tokens": 30}, "refusal": {"tools": [narrow]}}
    for reason, request in cases.items():
        whole, streamed = both_ways(client, **request)
        for message in (whole, streamed):
            assert (message.content, message.stop_reason) == ([], reason)
            assert "A call of Weather was withheld" in message.stop_details.explanation
        assert len(whole.safedecode["withheld_tool_calls"]) == 1


def test_usage_leaves_out_cached_tokens_and_a_full_context_is_named(client_of, write_gguf):
    client = client_of(safedecode.load(write_gguf(), threads=1, context=128)[0])
    endless = {"min_tokens": 999, "safedecode": {"loop_guard": False}}
    first, second = both_ways(client, extra_body=endless)
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens == first.usage.input_tokens
    assert second.usage.cache_read_input_tokens > 0
    assert first.stop_reason == second.stop_reason == "model_context_window_exceeded"
    assert client.models.list().data[0].max_input_tokens == 128


def test_errors_have_anthropics_shape(serve):
    server = serve(saying('{"currency": "JPY"}'), api_key="sesame", is_strict=True)
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        anthropic_client(server, api_key="no").messages.create(**ASK)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "authentication_error")
    client = anthropic_client(server)
    image = {"type": "image", "source": {"type": "url", "url": f"{server.base_url}models"}}
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\].source.url must be a data: URL"):
        client.messages.create(**ASK | {"messages": [{"role": "user", "content": [image]}]})
    form = {"format": {"type": "json_schema", "schema": Price.model_json_schema()}}
    for stream in (False, True):
        with pytest.raises(anthropic.APIStatusError) as refusal:
            list(client.messages.create(**ASK, output_config=form, stream=stream))
        assert refusal.value.body["error"]["changes"][0]["wanted"] == "JPY"


def test_a_hosted_tool_is_left_out_with_a_warning(client_of):
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    message = client_of(saying("Hello.")).beta.messages.create(**ASK, tools=tools)
    assert "was left out" in json.dumps(message.safedecode["warnings"])
