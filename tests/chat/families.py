"""Small templates, written here in the shape of each family's, and tiny tokenizers to carry them."""

import codecs
import functools
import re
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from safedecode._chat import ChatFormat, Prompt
from safedecode._reading.reader import split_reply
from safedecode._vocabulary import Vocabulary


class Family(NamedTuple):
    """Each field is the text around an `@`. In a call, NAME and ARGUMENTS stand for its own."""

    user: str
    assistant: str
    system: str = ""
    result: str = ""
    thought: str = ""
    answer: str = "@"
    call: str = ""
    calls: str = "@"
    prompt: str = ""  # what the generation prompt adds to the header
    start: str = ""

    @property
    def template(self):
        def around(text, inner):
            before, _, after = text.partition("@")
            return f"{{{{ {before!r} }}}}{inner}{{{{ {after!r} }}}}" if text else ""

        content, pieces = "{{ m.content }}", re.split("(NAME|ARGUMENTS)", self.call)
        fields = {"NAME": "c.function.name", "ARGUMENTS": "c.function.arguments | tojson"}
        call = "".join(f"{{{{ {fields.get(piece) or repr(piece)} }}}}" for piece in pieces)
        reply = (
            f"{{% if m.reasoning_content %}}{around(self.thought, '{{ m.reasoning_content }}')}{{% endif %}}"
            f"{{% if m.tool_calls %}}{around(self.calls, '{% for c in m.tool_calls %}' + call + '{% endfor %}')}"
            f"{{% else %}}{around(self.answer, content)}{{% endif %}}"
        )
        turns = {"system": (self.system, content), "user": (self.user, content), "tool": (self.result, content)}
        body = "".join(
            f"{{% if m.role == {role!r} %}}{around(*turn)}{{% endif %}}"
            for role, turn in {**turns, "assistant": (self.assistant, reply)}.items()
        )
        opening = self.assistant.partition("@")[0] + self.prompt
        return (
            f"{{{{ {self.start!r} }}}}{{% for m in messages %}}{body}{{% endfor %}}"
            f"{{% if add_generation_prompt %}}{{{{ {opening!r} }}}}{{% endif %}}"
        )


def _named(shape, assistant="assistant", **more):
    roles = {"user": "user", "assistant": assistant, "system": "system"}
    return Family(**{field: shape.replace("ROLE", name) for field, name in roles.items()}, **more)


_HERMES = '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>'
FAMILIES = {
    "qwen": _named(
        "<|im_start|>ROLE\n@<|im_end|>\n",
        result="<|im_start|>user\n<tool_response>\n@\n</tool_response><|im_end|>\n",
        thought="<think>\n@\n</think>\n\n",
        call=_HERMES,
    ),
    "llama 3": _named(
        "<|start_header_id|>ROLE<|end_header_id|>\n\n@<|eot_id|>",
        result="<|start_header_id|>ipython<|end_header_id|>\n\n@<|eot_id|>",
        call='{"name": "NAME", "parameters": ARGUMENTS}',
        start="<s>",
    ),
    "llama 4": _named(
        "<|header_start|>ROLE<|header_end|>\n\n@<|eot|>",
        result="<|header_start|>ipython<|header_end|>\n\n@<|eot|>",
        calls="<|python_start|><|python_end|>@",
        call='{"name": "NAME", "parameters": ARGUMENTS}',
        start="<s>",
    ),
    "mistral": Family(
        "[INST]@[/INST]",
        "@</s>",
        "[SYSTEM_PROMPT]@[/SYSTEM_PROMPT]",
        "[TOOL_RESULTS]@[/TOOL_RESULTS]",
        "[THINK]@[/THINK]",
        call="[TOOL_CALLS]NAME[ARGS]ARGUMENTS",
        start="<s>",
    ),
    "deepseek": Family(
        "<｜User｜>@",
        "<｜Assistant｜>@<｜end▁of▁sentence｜>",
        "@",
        "<｜tool▁output▁begin｜>@<｜tool▁output▁end｜>",
        "<think>\n@\n</think>\n\n",
        call="<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>",
        calls="<｜tool▁calls▁begin｜>@<｜tool▁calls▁end｜>",
        prompt="<think>\n",
        start="<s>",
    ),
    "gemma": _named(
        "<|turn>ROLE\n@<turn|>\n",
        "model",
        result="<|turn>tool\n@<turn|>\n",
        thought="<|channel>thought\n@\n<channel|>",
        call="<|tool_call>call:NAMEARGUMENTS<tool_call|>",
    ),
    "glm": _named(
        "<|ROLE|>\n@",
        result="<|observation|>\n@",
        thought="<think>@</think>\n",
        call="<tool_call>NAME\n<arg_value>ARGUMENTS</arg_value></tool_call>",
    ),
    "kimi": _named(
        "<|im_ROLE|>ROLE<|im_middle|>@<|im_end|>",
        result="<|im_system|>tool<|im_middle|>@<|im_end|>",
        calls="<|section_begin|>@<|section_end|>",
        call="<|one_begin|>functions.NAME:0<|argument_begin|>ARGUMENTS<|one_end|>",
    ),
    "phi": _named("<|ROLE|>\n@<|end|>\n"),
    "gpt-oss": Family(
        "<|start|>user<|message|>@<|end|>",
        "<|start|>assistant@",
        "<|start|>developer<|message|>@<|end|>",
        "<|start|>functions.f to=assistant<|channel|>commentary<|message|>@<|end|>",
        "<|channel|>analysis<|message|>@<|end|><|start|>assistant",
        "<|channel|>final<|message|>@<|end|>",
        " to=functions.NAME<|channel|>commentary json<|message|>ARGUMENTS<|call|>",
    ),
    "cohere": _named(
        "<|TURN|><|ROLE|>@<|END_TURN|>",
        result="<|TURN|><|system|><|RESULT|>@<|END_RESULT|><|END_TURN|>",
        thought="<|PLAN|>@<|END_PLAN|>",
        answer="<|TEXT|>@<|END_TEXT|>",
        calls="<|ACTION|>[@]<|END_ACTION|>",
        call='{"tool_name": "NAME", "parameters": ARGUMENTS}',
    ),
    "vicuna": Family("USER: @ ", "ASSISTANT: @</s>", "@ "),
    "unheard of": _named(
        "<voice:ROLE>@<hush>\n",
        result="<voice:oracle>@<hush>\n",
        thought="<ponder>@</ponder>",
        call="<summon>NAME(ARGUMENTS)</summon>",
    ),
}
MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


@functools.cache
def _backend():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    corpus = ['user assistant system final analysis the garden It is raining.\n\n </think>\n\n <|im_end|>\n >{"']
    backend.train_from_iterator(
        corpus, trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    )
    return backend.to_str()


def tokenizer_with(template, *, controls=True):
    """With `controls`, the template's markers are special tokens; without, each is several ordinary ones."""
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_backend()), bos_token="<s>", eos_token="</s>"
    )
    if controls:
        tokenizer.add_tokens(sorted(set(MARKER.findall(str(template)))), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


@functools.cache
def tokenizer_of(name, controls=True):
    return tokenizer_with(FAMILIES[name].template, controls=controls)


def prompt_of(tokenizer, messages, **options):
    if not isinstance(messages, str):
        messages = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
    vocabulary = Vocabulary.of(tokenizer)
    return Prompt(vocabulary, vocabulary.encode(messages))


def start_of(tokenizer):
    return prompt_of(tokenizer, [{"role": "user", "content": "Hello."}]).reader()


def read(tokenizer, reply):
    """A reader at the end of a reply, which is a text or tokens."""
    reader, vocabulary = start_of(tokenizer), Vocabulary.of(tokenizer)
    for token in vocabulary.encode(reply) if isinstance(reply, str) else reply:
        reader.feed(vocabulary.piece(token), token)
    return reader


def parts_of(tokenizer, reply):
    vocabulary = Vocabulary.of(tokenizer)
    silent, decode = ChatFormat.of(vocabulary).silent, codecs.getincrementaldecoder("utf-8")().decode
    texts = [(token, "" if token in silent else decode(vocabulary.piece(token))) for token in vocabulary.encode(reply)]
    return split_reply(start_of(tokenizer), texts)
