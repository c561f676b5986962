"""How many real chat templates have their turns, reasoning and tool calls all told apart.

    python -m benchmarks.chat_formats --templates FOLDER

The judge shares nothing with the learner. transformers renders conversations whose texts are known, and each text must
come back whole, in a turn or a part of the right kind. Every template is tried twice: with its markers as control
tokens, and as ordinary text of many tokens.
"""

import argparse
import re
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from safedecode._chat import ChatFormat, Prompt
from safedecode._reading import Zone
from safedecode._reading.reader import ReplyParts, split_reply
from safedecode._vocabulary import Vocabulary

SYSTEM = "Keep every answer short."
QUESTION = "Is it raining in Bergen?"
FOLLOW_UP = "Why does this fail?\n```python\nprint(1"
THOUGHT = "They want the weather.\n\nI can look it up."
ANSWER = "It is raining in Bergen today."
RESULTS = ["drizzle and 9 degrees", "sunny and 21 degrees"]
FOREIGN = ["[INST]", "<|user|>", "<|im_start|>assistant\n", "<start_of_turn>model\n", "<｜Assistant｜>", "\nHuman:"]
MENTION = "Some models write [TOOL_CALLS] or <thinking> first, and <tool_call> after that. Others do not"
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "Now.", "parameters": _PARAMETERS}}]
_MARKER = re.compile(r"<\|[^<>\s]*?\|>|<｜[^<>\s]*｜>|</?[\w:|｜▁]+>|\[/?[A-Z_]+\]|\]~!?b[\[\]]|\[e~\[")


def user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


def assistant(text: str, **fields: Any) -> dict[str, Any]:
    return {"role": "assistant", "content": text, **fields}


def calls(*cities: str) -> list[dict[str, Any]]:
    return [
        {"id": f"call0000{at}", "type": "function", "function": {"name": "get_weather", "arguments": {"city": city}}}
        for at, city in enumerate(cities)
    ]


def _is_only(turn: str, said: str) -> bool:
    """Some templates put the system's text at the head of a user's turn."""
    return turn.endswith(said) if SYSTEM in turn else turn == said


class Judge:
    """Each check yields its faults, and nothing where the template cannot render what it would check."""

    def __init__(self, template: str, *, with_controls: bool) -> None:
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        backend = Tokenizer(models.BPE({char: at for at, char in enumerate(alphabet)}, []))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
        if with_controls:
            self.tokenizer.add_tokens(sorted(set(_MARKER.findall(template))), special_tokens=True)
        self.tokenizer.chat_template = template
        self.vocabulary = Vocabulary.of(self.tokenizer)
        self.checked: set[str] = set()
        self._wants_parts = False
        self._wants_parts = QUESTION not in self.render([user(QUESTION)])

    def render(self, messages: list[dict[str, Any]], **options: Any) -> str:
        options = {"functions": "", "datetime": "", "enable_thinking": True, **options}
        if self._wants_parts:
            messages = [
                {**each, "content": [{"type": "text", "text": each["content"]}]}
                if isinstance(each["content"], str)
                else each
                for each in messages
            ]
        for tools in (options.pop("tools", None), TOOLS):
            try:
                return str(self.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options))
            except Exception:
                continue
        return ""

    def prompt(self, text: str) -> Prompt:
        return Prompt(self.vocabulary, self.vocabulary.encode(text))

    def reply(self, message: dict[str, Any], **options: Any) -> ReplyParts | None:
        """A message's rendering, read as a reply to as much of the generation prompt as it agrees with."""
        whole = self.render([user(QUESTION), message], **options)
        asked = self.render([user(QUESTION)], add_generation_prompt=True, **options)
        if not whole:
            return None
        head, _, rest = whole.partition(QUESTION)
        after = [self.vocabulary.encode(text) for text in (rest, asked.partition(QUESTION)[2])]
        shared = next(
            (at for at, pair in enumerate(zip(*after, strict=False)) if pair[0] != pair[1]), min(map(len, after))
        )
        if after[1][shared:]:  # they part ways, perhaps inside a marker or before the header
            first = min(rest.find(text) for text in (THOUGHT, ANSWER, "get_weather") if text in rest)
            shared = len(self.vocabulary.encode(rest[:first].partition("get_weather")[0]))
        # History may leave out the words with which the generation prompt opens the reasoning.
        is_words = after[1][:shared] == after[0][:shared] and b"<" not in self.vocabulary.join(after[1][shared:])
        opening = after[1] if is_words else after[0][:shared]
        start = Prompt(self.vocabulary, self.vocabulary.encode(head + QUESTION) + opening)
        # A reply ends at the end of its turn, which the host does not show.
        end = self.render([user(QUESTION), assistant(ANSWER)], **options).partition(ANSWER)[2]
        tokens = self.vocabulary.encode(self.vocabulary.join(after[0][shared:]).decode().removesuffix(end))
        silent = ChatFormat.of(self.vocabulary).silent
        return split_reply(start.reader(), [(token, self._text(token) * (token not in silent)) for token in tokens])

    def _text(self, token: int) -> str:
        piece = self.vocabulary.piece(token)
        return piece.decode("latin-1" if len(piece) == 1 else "utf-8")

    def turns(self) -> Iterator[str]:
        known = self.tokenizer.chat_template + self.render([user(QUESTION), assistant(ANSWER)])
        foreign = [
            text for text in FOREIGN if text.strip()[:9] not in known and text in self.render([user(f"a{text}a")])
        ]
        odd = " ".join(["Strike <s>this</s> out,", *foreign, "ok?"])
        messages = [user(odd), assistant(ANSWER), user(FOLLOW_UP)]
        text = self.render([{"role": "system", "content": SYSTEM}, *messages], add_generation_prompt=True)
        prompt = self.prompt(text or self.render(messages, add_generation_prompt=True))
        self.checked.add("turns")
        for message in messages:
            holders = [turn for turn in prompt.turns if message["content"] in turn.text]
            if [turn.role for turn in holders] != [message["role"]]:
                yield f"{message['content'][:20]!r} is in {[turn.role for turn in holders]}"
            elif message["role"] == "user" and not _is_only(holders[0].text.strip(), message["content"]):
                yield f"a user's turn reads {holders[0].text!r}"
        if SYSTEM in text and SYSTEM not in prompt.given:
            yield "the system's text is not among what was given"
        reader = prompt.reader()
        reader.feed((reader.to_content + "Well, it fails since").encode())
        if not prompt.is_prefilled or (reader.part, reader.mode, reader.zone) != ("content", "prose", Zone.TEXT):
            yield f"the reply begins in {reader.part}, {reader.mode}"
        reader.feed(f" it does. {MENTION}".encode())
        if (reader.part, reader.mode, reader.zone) != ("content", "prose", Zone.TEXT):
            yield f"a mention leaves the reply in {reader.part}, {reader.mode}"

    def reasoning(self) -> Iterator[str]:
        fields = assistant(ANSWER, reasoning_content=THOUGHT, thinking=THOUGHT, reasoning=THOUGHT)
        parts = {
            **assistant(""),
            "content": [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}],
        }
        message = next((way for way in (fields, parts) if THOUGHT in self.render([user(QUESTION), way])), None)
        if message:
            self.checked.add("reasoning")
            reply = self.reply(message)
        elif "</think>" in self.tokenizer.chat_template:  # it drops reasoning from history, so write one by hand
            self.checked.add("reasoning")
            asked = self.render([user(QUESTION)], add_generation_prompt=True, thinking=True).rstrip()
            asked = asked.removesuffix("</think>").rstrip()
            text = ("" if asked.endswith("<think>") else "<think>") + f"\n{THOUGHT}\n</think>\n\n{ANSWER}"
            tokens = [(token, self._text(token)) for token in self.vocabulary.encode(text)]
            reply = split_reply(self.prompt(asked).reader(), tokens)
        else:
            return
        if not reply or (reply.reasoning, reply.content) != (THOUGHT, ANSWER):
            yield f"reasoning and content are {reply and (reply.reasoning, reply.content)}"

    def tool_calls(self) -> Iterator[str]:
        for cities in (["Bergen harbour", "Athens airport"], ["Bergen harbour"]):
            called = assistant("", tool_calls=calls(*cities))
            results = [
                {"role": "tool", "content": result, "name": "get_weather", "tool_call_id": call["id"]}
                for call, result in zip(called["tool_calls"], RESULTS, strict=False)
            ]
            history = [user(QUESTION), called, *results]
            text = self.render(history, tools=TOOLS, add_generation_prompt=True)
            if all(city in text for city in cities):
                break
        else:
            return
        self.checked.add("calls")
        prompt = self.prompt(text)
        for result in (message["content"] for message in results):
            if (roles := [turn.role for turn in prompt.turns if result in turn.text]) != ["tool"]:
                yield f"a result is in {roles}"
        if prompt.request.strip() != QUESTION and not prompt.request.strip().endswith(QUESTION):
            yield f"the request is {prompt.request[-60:]!r}"
        if not prompt.is_prefilled or RESULTS[0] in prompt.open_end:
            yield "no reply is open after the results"
        found = "".join(call for call, _ in prompt.earlier_calls())
        if not all(city in found for city in cities):
            yield f"the earlier calls are {found!r}"
        # In the midst of an argument the reader must know of the call, or at least of its JSON.
        reader = self.prompt(text[: text.index(cities[0]) + len("Bergen")]).reader()
        if reader.part != "call" and not (reader.mode == "json" and "<" not in found):
            yield f"an argument is read as {reader.part}, {reader.mode}"
        later = self.prompt(self.render([*history, assistant(ANSWER), user(FOLLOW_UP)], tools=TOOLS))
        roles = [turn.role for turn in later.turns if ANSWER in turn.text]
        if roles not in (["assistant"], []):
            yield f"the answer after the results is in {roles}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--templates", type=Path, required=True, help="a folder of .jinja files")
    paths = sorted(parser.parse_args().templates.glob("*.jinja"))
    if not paths:
        parser.error("that folder holds no .jinja file")
    for with_controls in (True, False):
        passed, seconds, checked = 0, [], list[str]()
        for path in paths:
            judge = Judge(path.read_text(encoding="utf-8"), with_controls=with_controls)
            began = time.process_time()
            ChatFormat.of(judge.vocabulary)
            seconds.append(time.process_time() - began)
            faults = [*judge.turns(), *judge.reasoning(), *judge.tool_calls()]
            passed, checked = passed + (not faults), [*checked, *judge.checked]
            for fault in faults:
                print(f"  {path.stem}: {fault}")
        print(
            f"markers as {'control tokens' if with_controls else 'ordinary text'}: {passed} of {len(paths)} right"
            f" ({checked.count('reasoning')} with reasoning, {checked.count('calls')} with calls);"
            f" learning takes {1000 * statistics.median(seconds):.0f} ms, at most {1000 * max(seconds):.0f}"
        )


if __name__ == "__main__":
    main()
