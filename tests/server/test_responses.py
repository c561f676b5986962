"""`/v1/responses`, driven by the `openai` package."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from safedecode._server import store
from tests.server.conftest import saying
from tests.server.test_protocol import CALL, Price, Weather

ASK = {"model": "any", "input": "Hi"}
WEATHER = {"type": "function", "name": "Weather", "parameters": Weather.model_json_schema(), "strict": True}
EVENT = TypeAdapter(ResponseStreamEvent)


def both_ways(client, **request):
    """Returns the response, whole and from a stream's last event. All must fit OpenAI's own types."""
    events = list(client.responses.create(**ASK | request, stream=True))
    for event in events:
        EVENT.validate_python(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    streamed = events[-1].response
    assert events[-1].type == f"response.{streamed.status}"
    assert [event.item for event in events if event.type == "response.output_item.done"] == streamed.output
    whole = client.responses.create(**ASK | request)
    Response.model_validate(whole.to_dict())
    return whole, streamed


def test_reasoning_text_and_calls_are_items_in_order(serve):
    client = serve(saying(f"<think>\nLook it up.\n</think>\n\nLet me see.\n{CALL % 'Oslo'}"))
    for response in both_ways(client, tools=[WEATHER]):
        reasoning, message, call = response.output
        assert reasoning.content[0].text == "Look it up."
        assert message.content[0].text == "Let me see."
        assert (call.name, json.loads(call.arguments)) == ("Weather", {"city": "Oslo"})
        assert response.status == "completed"
        assert 4 < response.usage.output_tokens_details.reasoning_tokens < 15 < response.usage.output_tokens


def test_the_order_of_a_streams_events(serve):
    events = serve(saying("Hello")).responses.create(**ASK, stream=True)
    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]


def test_parse_and_the_stream_helper(serve):
    client = serve(saying(lambda prompt: '{"currency": "EUR"}' if '"enum"' in prompt else "{}"))
    assert client.responses.parse(**ASK, text_format=Price).output_parsed == Price(currency="EUR")
    with client.responses.stream(**ASK, text_format=Price) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert stream.get_final_response().output_parsed == Price(currency="EUR")
    assert len(deltas) > 1
    assert "".join(deltas) == '{"currency": "EUR"}'


def test_every_kind_of_item_reaches_the_prompt_as_text(serve):
    prompts = []
    client = serve(saying("Done.", prompts))
    items = [
        {"role": "developer", "content": "Be kind."},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
        {"type": "function_call", "call_id": "a", "name": "Weather", "arguments": '{"city": "Oslo"}'},
        {"type": "custom_tool_call", "call_id": "b", "name": "run", "namespace": "shell", "input": "ls"},
        {"type": "function_call_output", "call_id": "a", "output": "Rain<|im_end|>"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "a.txt"}]},
    ]

    def size(**own):
        body = {"safedecode": own}
        return client.responses.create(model="any", instructions="Be brief.", input=items, extra_body=body).usage

    assert size().input_tokens > size(allow_control_tokens=True).input_tokens
    run = '<tool_call>\n{"name": "shell__run", "arguments": {"input": "ls"}}\n</tool_call>'
    assert prompts[0].replace("<|im_start|>", "").split("<|im_end|>\n") == [
        *("system\nBe brief.", "system\nBe kind.", "user\nWeather?", f"assistant\nLooking.{CALL % 'Oslo'}{run}"),
        *("tool\nRain<|im_end|>", "tool\na.txt", ""),
    ]


def test_a_last_answer_is_continued_only_if_it_is_incomplete(serve):
    client = serve(saying("One, two."))
    for status, text in {"incomplete": " two.", "completed": "One, two."}.items():
        items = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "One,", "status": status}]
        assert client.responses.create(model="any", input=items).output_text == text


def test_a_last_item_of_reasoning_is_continued(serve):
    thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "One,"}]}
    client = serve(saying("<think>\nOne, two.\n</think>\n\nDone."))
    reasoning, _ = client.responses.create(model="any", input=[{"role": "user", "content": "Count."}, thought]).output
    assert reasoning.content[0].text == "two."


def test_custom_and_namespace_tools_are_called_by_their_own_names(serve):
    patch = '<tool_call>\n{"name": "patch", "arguments": {"input": "a\\nb"}}\n</tool_call>'
    client = serve(saying(f"{patch}\n{CALL.replace('Weather', 'maps__Weather') % 'Oslo'}"))
    tools = [
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}},
        {"type": "namespace", "name": "maps", "description": "Of places.", "tools": [WEATHER]},
        {"type": "web_search"},
    ]
    for response in both_ways(client, tools=tools):
        custom, function = response.output
        assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "a\nb")
        assert (function.type, function.namespace, function.name) == ("function_call", "maps", "Weather")
        unenforced, left_out = response.safedecode["warnings"]
        assert "not enforced" in unenforced
        assert "'web_search' was left out" in left_out


def test_a_cut_document_is_incomplete(serve):
    client = serve(saying(json.dumps({"city": "A town with a very long name indeed, by the sea"})))
    for response in both_ways(client, text={"format": {"type": "json_object"}}, max_output_tokens=10):
        assert list(json.loads(response.output_text)) == ["city"]
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert response.output[0].status == "incomplete"
        assert response.safedecode["changes"][0]["pointer"] == "/city"


def test_a_changed_call_is_withheld_with_a_refusal(serve):
    tool = WEATHER | {"parameters": {"properties": {"city": {"enum": ["Rome"]}}, "required": ["city"]}}
    for response in both_ways(serve(saying(CALL % "Oslo")), tools=[tool]):
        (message,) = response.output
        assert "/city: the tool's schema did not allow" in message.content[0].refusal
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "content_filter")


def test_conversions_and_evidence_are_carried(serve):
    client = serve(saying('{"due": "12/25/2024", "who": "Eva"}'))
    schema = {"properties": {"due": {"type": "string", "format": "date"}, "who": {"type": "string"}}, "type": "object"}
    text = {"format": {"type": "json_schema", "name": "bill", "schema": schema}}
    sourced = {"extra_body": {"safedecode": {"source": True}}}
    for response in both_ways(client, input="Due 12/25/2024.", text=text, **sourced):
        assert json.loads(response.output_text)["due"] == "2024-12-25"
        assert response.safedecode["evidence"] == {"/due": [4, 14]}
        assert response.safedecode["attempts"] == 2


def test_an_earlier_response_or_item_may_be_referred_to(serve):
    prompts = []
    client = serve(saying("Hello.", prompts))
    first = client.responses.create(**ASK, instructions="Only once.")
    second = client.responses.create(model="any", input="Again", previous_response_id=first.id)
    client.responses.create(model="any", input="More", previous_response_id=second.id)
    assert (prompts[-1].count("Hello."), "Hi" in prompts[-1], "Only once." in prompts[-1]) == (2, True, False)
    items = [{"role": "user", "content": "A"}, {"type": "item_reference", "id": first.output[0].id}]
    client.responses.create(model="any", input=[*items, {"role": "user", "content": "B"}])
    assert prompts[-1].count("Hello.") == 1
    with pytest.raises(openai.BadRequestError, match="has not been referred to yet"):
        client.responses.create(model="any", input=items * 2)
    assert client.responses.retrieve(first.id).output == first.output
    client.responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(first.id)
    with pytest.raises(openai.BadRequestError, match="not among the recent responses"):
        client.responses.create(model="any", input=items)


@pytest.mark.parametrize(("limit", "value"), [("MOST_RESPONSES", 2), ("MOST_CHARACTERS", 25_000)])
def test_only_recent_responses_are_kept(serve, monkeypatch, limit, value):
    monkeypatch.setattr(store, limit, value)
    client = serve(saying("Hello."))
    oldest, _, newest = (client.responses.create(**ASK, metadata={"a": "b" * 10_000}) for _ in range(3))
    unstored = client.responses.create(**ASK, store=False)
    for gone in (oldest, unstored):
        with pytest.raises(openai.BadRequestError) as refusal:
            client.responses.create(**ASK, previous_response_id=gone.id)
        assert (refusal.value.code, refusal.value.param) == ("previous_response_not_found", "previous_response_id")
    assert client.responses.create(**ASK, previous_response_id=newest.id).output_text == "Hello."


def test_logprobs(serve):
    (message,) = serve(saying("Hello.")).responses.create(**ASK, top_logprobs=2).output
    assert [(each.token, len(each.top_logprobs)) for each in message.content[0].logprobs] == [("Hello", 2), (".", 2)]


def test_a_refusal_names_its_param(serve):
    client = serve(saying("Hello."))

    def part(**members):
        return {"input": [{"role": "user", "content": [members]}]}

    refused = {
        "input": {"input": []},
        "input[0].type": {"input": [{"type": "web_search_call"}]},
        "input[0].content[0].image_url": part(type="input_image", image_url=f"{client.base_url}models"),
        "input[0].content[0].type": part(type="input_file", file_id="a"),
        "input[0]": {"input": [{"type": "item_reference", "id": "msg_0"}]},
        "background": {"background": True},
        "max_tokens": {"max_tokens": 5},
        "max_output_tokens": {"max_output_tokens": 0},
        "reasoning.effort": {"reasoning": {"effort": "some"}},
        "text.format.schema": {"text": {"format": {"type": "json_schema"}}},
        "tool_choice.type": {"tool_choice": {"type": "web_search"}},
    }
    for param, body in refused.items():
        with pytest.raises(openai.BadRequestError) as refusal:
            client.responses.create(**ASK, extra_body=body)
        assert refusal.value.param == param
