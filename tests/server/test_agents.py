"""Agents with two tools, over each of the three protocols."""

import functools

import agents
import anthropic
import openai
import pytest
from pydantic import BaseModel

import safedecode
from safedecode._hosts.transformers.host import TransformersHost
from tests.server.conftest import anthropic_client, saying
from tests.server.test_protocol import agent_of

QUESTION = "What are the temperature and the local time in Oslo?"
CALL = '<tool_call>\n{"name": "%s", "arguments": {"city": "Oslo"}}\n</tool_call>'


def get_temperature(city: str) -> str:
    """Gives the temperature in a city."""
    return "7 degrees Celsius"


def get_time(city: str) -> str:
    """Gives the local time in a city."""
    return "14:30"


def over_chat(client):
    class Report(BaseModel):
        celsius: int
        time: str

    return str(agent_of(client, Report, get_temperature, get_time).run_sync(QUESTION).output)


def over_responses(client):
    """The Agents SDK at its defaults, but for its tracing, which would go to OpenAI."""
    agents.set_tracing_disabled(True)
    agents.set_default_openai_client(openai.AsyncOpenAI(base_url=client.base_url, api_key="none"), False)
    agent = agents.Agent("Assistant", tools=[agents.function_tool(get_temperature), agents.function_tool(get_time)])
    return agents.Runner.run_sync(agent, QUESTION).final_output


def over_messages(client):
    tools = [anthropic.beta_tool(get_temperature), anthropic.beta_tool(get_time)]
    runner = anthropic_client(client).beta.messages.tool_runner(
        model="any", max_tokens=200, tools=tools, messages=[{"role": "user", "content": QUESTION}], max_iterations=5
    )
    return runner.until_done().content[-1].text


@pytest.mark.parametrize("ask", [over_responses, over_messages])
def test_a_scripted_model_calls_one_tool_after_the_other(serve, ask):
    def reply_to(prompt):
        if "14:30" in prompt:
            return "It is cold, and afternoon."
        return CALL % ("get_time" if "7 degrees" in prompt else "get_temperature")

    assert ask(serve(saying(reply_to))) == "It is cold, and afternoon."


@functools.cache
def granite():
    return TransformersHost(*safedecode.load("ibm-granite/granite-4.0-350m", packed=True))


@pytest.mark.real_model
@pytest.mark.parametrize("ask", [over_chat, over_responses, over_messages])
def test_a_real_model_uses_two_tools(serve, ask):
    answer = ask(serve(granite()))
    assert "7" in answer
    assert "14:30" in answer or "2:30" in answer
