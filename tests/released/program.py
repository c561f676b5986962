"""A user's program, against the public names of commit ec77c91. What that commit gave is in `ec77c91.json`.

To record it again, run this file with that commit's package first on the path.
"""

import asyncio
import dataclasses
import json
import warnings
from pathlib import Path

import torch
from pydantic import BaseModel
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import safedecode

RECORD = Path(__file__).with_name("ec77c91.json")
FIELDS = "text spans finish_reason valid forced loops error token_ids prompt_tokens reasoning message".split()
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MIXED = (
    "The old tram passed the old harbour, 3 times, at the harbour wall.\n"
    '```py\ntram = tram + 1\n```\n[{"city": "Oslo"}, {"city": "Oslo"}]'
)
POLICIES = {
    "default": {},
    "strong": {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.5},
    "bounded": {"frequency_penalty": 2, "max_penalty": 1.5, "half_life": 8, "exempt": {"harbour": 0.5}},
    "varied": {"repetition_penalty": 1, "vary": ["/*/city"], "logit_bias": {"wall": -2}},
    **{name: {"policy": name} for name in "chat creative technical summary code json agent faithful".split()},
}


class Order(BaseModel):
    item: str
    count: int


def weather(city: str) -> str:
    """Gives the weather."""


def speaker(tokenizer, reply):
    """Writes the reply. Put off that, it closes what is open."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), eos_token_id=2, use_cache=False, **sizes))
    wanted, ways_out = [*tokenizer.encode(reply), 2], [2, *tokenizer.convert_tokens_to_ids(['"', "}", "1"])]

    def script(module, arguments, keywords, output):
        written = tokenizer.decode(keywords["input_ids"][0]).rpartition("assistant\n")[2]
        output.logits = -torch.linspace(30, 31, len(tokenizer)).repeat(1, 1, 1)
        output.logits[..., ways_out] = -torch.linspace(8, 11, len(ways_out))
        if reply.startswith(written):
            output.logits[..., wanted[len(tokenizer.encode(written))]] = 0

    model.register_forward_hook(script, with_kwargs=True)
    return model


def plain(result):
    fields = {name: value for name, value in dataclasses.asdict(result).items() if name in FIELDS}
    for call in fields["message"].get("tool_calls", ()):
        del call["id"]
    return fields | {"data": repr(result.data), "calls": [[c.name, c.arguments, c.forced] for c in result.tool_calls]}


def losses(tokenizer, options):
    step, row = (
        safedecode.SafeLogitsProcessor(tokenizer, **options),
        torch.tensor([tokenizer.encode(f"Go on.\n{MIXED}")]),
    )
    scores = torch.ones(1, len(tokenizer))
    return [round(1 - step(row[:, :at], scores)[0, row[0, at]].item(), 3) for at in range(4, row.shape[1])]


def run():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", chat_template=TEMPLATE)
    order, call = (
        '{"count": 3, "item": "green tea from the hills"}',
        '{"name": "weather", "arguments": {"city": "Oslo"}}',
    )
    calls = {
        "mixed": (MIXED, {"stop": ["```py"], "seed": 1, "do_sample": True, "top_k": 1}),
        "reasoning": ("<think>\nHm.\n</think>\nYes.", {"chat_template_kwargs": {"unused": 1}}),
        "typed": (order, {"schema": Order, "key_order": "any", "strict_schema": True}),
        "closed": (order, {"schema": Order, "key_order": "any", "max_new_tokens": 14}),
        "cut": (order, {"schema": Order, "key_order": "any", "max_new_tokens": 14, "on_budget": "cut"}),
        "call": (f"<tool_call>\n{call}\n</tool_call>", {"tools": [weather], "parallel_tool_calls": False}),
    }
    seen = {"losses": {name: losses(tokenizer, options) for name, options in POLICIES.items()}}
    for name, (reply, options) in calls.items():
        arguments = (speaker(tokenizer, reply), tokenizer, "Go on.")
        *events, last = safedecode.stream(*arguments, **options)
        seen[name] = plain(safedecode.generate(*arguments, **options))
        seen[name]["the same in every way"] = last.result == asyncio.run(safedecode.agenerate(*arguments, **options))
        seen[name]["streamed"] = ["".join(event.text for event in [*events, last]), last.partial]
    looping = "Dawn came." + " The boats rocked on the grey water." * 20
    seen["loops"] = [dataclasses.asdict(loop) for loop in safedecode.find_loops(looping, prompt="Write.")]
    with warnings.catch_warnings(record=True, action="always", category=safedecode.LoopWarning) as caught:
        ids = torch.tensor([tokenizer.encode("<|im_start|>assistant\n")])
        output = safedecode.wrap(speaker(tokenizer, looping), tokenizer, "faithful").generate(ids, max_new_tokens=200)
    seen["rewound"] = [
        tokenizer.decode(output[0]),
        *(bool(each.message.discarded) for each in caught if each.category is safedecode.LoopWarning),
    ]
    return json.loads(json.dumps(seen))


if __name__ == "__main__":
    RECORD.write_text(
        "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in run().items()) + "\n}\n"
    )
