from harness.vllm_engine import Params, StructuredOutputs

PROMPT = "<|im_start|>user\nTell me about Kowalczyk's garden.<|im_end|>\n<|im_start|>assistant\n"
PROSE = "The garden has roses, and the roses like water. A garden needs water, and the"
REVIEW = {
    "type": "object",
    "properties": {
        "review": {"type": "string"},
        "verdict": {"enum": ["a truly good film", "a truly bad film"]},
        "tag": {"type": "string", "pattern": "^[a-z ]+$"},
    },
    "required": ["review", "verdict", "tag"],
}


def closing(schema, regex=None, **more):
    return Params(structured_outputs=StructuredOutputs(schema, regex), extra_args={"on_budget": "close"}, **more)
