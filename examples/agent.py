"""An agent with two tools: it calls them until it can answer."""

from typing import Literal

from transformers import AutoModelForCausalLM, AutoTokenizer

import safedecode

NAME = "ibm-granite/granite-4.0-350m"


def get_weather(city: str, unit: Literal["celsius", "fahrenheit"] = "celsius") -> str:
    """Gives the weather in a city."""
    return f"rain, {12 if unit == 'celsius' else 54} degrees {unit}"


def get_time(city: str) -> str:
    """Gives the time in a city."""
    return "14:05"


model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"), AutoTokenizer.from_pretrained(NAME)
tools = {"get_weather": get_weather, "get_time": get_time}
messages = [{"role": "user", "content": "What are the weather and the time in Oslo?"}]
# Changed calls are kept, so that the model can be told why they were not run.
options = {"tools": [*tools.values()], "policy": "agent", "keep_changed_calls": True}
while (result := safedecode.generate(model, tokenizer, messages, **options)).tool_calls:
    messages.append(result.message)
    for call in result.tool_calls:
        if call.changes:
            answer = f"Not run: these values did not fit the tool or the token limit: {call.changes}"
        elif call.repeats >= 3:
            answer = "Not run: this call has already been tried."
        else:
            answer = tools[call.name](**call.arguments)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": answer})
        print(call.name, call.arguments, "->", answer)
print(result.text)
