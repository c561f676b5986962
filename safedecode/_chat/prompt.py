"""A prompt, taken apart: its turns, what a reply may copy from it, and the open end that the reply continues."""

import bisect
import itertools
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import NamedTuple

from safedecode._reading import Mode, Reader
from safedecode._reading.markers import CONTROL
from safedecode._reading.reader import split_reply
from safedecode._vocabulary import Vocabulary
from . import probes
from .call_syntax import HERMES
from .chat_format import ChatFormat
from .template import Message
from .turns import ChatRole, TurnSpan

MAX_PROMPT_LENGTH = 4_000_000  # characters: about a million tokens
_TURN_BREAK = "\f"
_TOOL_DEFINITION = re.compile(r'"parameters":\s*\{\s*"(?:type|properties|required)"')


class Turn(NamedTuple):
    role: ChatRole
    text: str


class Exchange(NamedTuple):
    """A call as `CallSyntax.read` gives it, its result less any id, and which of the model's turns made it."""

    call: str
    result: str
    turn: int


class Prompt:
    """For an encoder-decoder model, `tokens` are the encoder's and `decoder_tokens` begin the reply."""

    def __init__(
        self, vocabulary: Vocabulary, tokens: Sequence[int], decoder_tokens: Sequence[int] | None = None
    ) -> None:
        self.format = ChatFormat.of(vocabulary)
        self._vocabulary = vocabulary
        self._tokens = [*tokens, *(decoder_tokens or ())]
        self._text = self._decode(tokens)
        self._spans = self.format.split(self._text)
        if decoder_tokens is not None:
            begun = self._decode(list(itertools.dropwhile(vocabulary.special.__contains__, decoder_tokens)))
            self._text += self._decode(decoder_tokens)
            self._spans.append(TurnSpan("assistant", len(self._text) - len(begun), len(self._text)))
        self.open_end = self._text_of(self._spans[-1])
        self.is_prefilled = self._spans[-1].role == "assistant"

    def _decode(self, tokens: Sequence[int]) -> str:
        # With this error handler, text and bytes can be cut at the same places.
        return self.format.marked_bytes(tokens).decode(errors="surrogateescape")

    def _text_of(self, turn: TurnSpan) -> str:
        text = self._text[turn.start : turn.end].replace(CONTROL, "")
        return text.encode(errors="surrogateescape").decode(errors="replace")

    def reader(self, fixed: Mode | None = None) -> Reader:
        """A reader that stands where the reply begins."""
        reader = Reader(fixed, self.format.reply)
        syntax = self.format.call_syntax
        reader.layout.has_bare_calls = bool(syntax and not syntax.marker and _TOOL_DEFINITION.search(self.given))
        reader.feed_open_end(self.open_end, begins_turn=self.is_prefilled)
        return reader

    @cached_property
    def turns(self) -> list[Turn]:
        """Each turn less its header and its end. The last is the open end, and only that may be blank."""
        return [Turn(turn.role, self._text_of(turn)) for turn in self._spans]

    @property
    def earlier_replies(self) -> list[str]:
        return [text for role, text in self.turns[:-1] if role == "assistant"]

    @cached_property
    def request(self) -> str:
        """The last thing that the user said, or else that the model was told."""
        told = [turn for turn in reversed(self.turns) if turn.role != "assistant" and turn.text.strip()]
        return min(told, key=lambda turn: turn.role != "user").text if told else ""

    @cached_property
    def given(self) -> str:
        """Everything that the model did not write itself."""
        return "\n".join(text for role, text in self.turns if role != "assistant")

    def callers_text(self) -> tuple[str, str]:
        """`given` and `request`, less the template's own text and the definitions of tools."""
        strip = self._vocabulary.table(_Boilerplate).strip
        given = "\n".join(strip(turn) for turn in self.turns if turn.role != "assistant")
        return given, strip(Turn("user", self.request))

    @cached_property
    def exchanges(self) -> list[Exchange]:
        """The tool calls since the user last spoke."""
        syntax = self.format.call_syntax or HERMES
        exchanges = []
        for turn, (text, results) in enumerate(self.earlier_calls()):
            calls = syntax.read(text)
            results = [syntax.without_ids(text, result).strip() for result in results]
            paired = results if len(results) == len(calls) else ["\n".join(results)] * len(calls)
            exchanges += [Exchange(*pair, turn) for pair in zip(calls, paired, strict=True)]
        return exchanges

    def earlier_calls(self) -> list[tuple[str, list[str]]]:
        """For each turn since the user last spoke: the text of its tool calls, and their results."""
        calls = []
        results: list[str] = []
        for role, text in itertools.takewhile(lambda turn: turn.role != "user", reversed(self.turns[:-1])):
            if role == "assistant" and results:
                start = Reader(None, self.format.reply)
                start.feed_open_end("", begins_turn=True)
                reply = split_reply(start, [(None, text)])
                # Some families write a call as bare JSON, which only its result tells from an answer.
                calls.append(("\n".join(reply.calls) or reply.content, results))
            results = [text, *results] if role == "tool" else []
        return calls[::-1]

    def turn_tokens(self) -> Iterator[tuple[bool, list[int], list[int]]]:
        """For each turn: whether it is the model's own, the tokens of its header, and those of its text."""
        ends = list(itertools.accumulate(map(len, self.format.marked_pieces(self._tokens))))
        characters = size = done = 0
        for turn in self._spans:
            borders = []
            for border in (turn.start, turn.end):
                size += len(self._text[characters:border].encode(errors="surrogateescape"))
                characters = border
                borders.append(bisect.bisect_right(ends, size))
            yield turn.role == "assistant", self._tokens[done : borders[0]], self._tokens[borders[0] : borders[1]]
            done = borders[1]


class _Boilerplate:
    """What a template adds to the turns of a prompt, learnt by rendering probes."""

    _ANCHOR = 20  # characters on each side of the definitions of tools, by which they are found
    _WORDS = re.compile(f"{probes.SYSTEM}|{probes.ASKED}|{_TURN_BREAK}")

    def __init__(self, vocabulary: Vocabulary) -> None:
        def rendered(messages: list[Message], tools: Sequence[Message] | None) -> str:
            prompt = Prompt(vocabulary, vocabulary.encode(ChatFormat.of(vocabulary).render(messages, tools) or ""))
            return _TURN_BREAK.join(text for _, text in prompt.turns)

        # These share nothing with the probe's tool, not even an order of keys, so what both renderings share is fixed.
        function = {"parameters": {"properties": {}, "type": "object"}, "description": "Other", "name": "other"}
        others = [{"function": function, "type": "function"}] * 2
        self._around_tools = set[tuple[str, str]]()
        texts: list[str] = []
        for messages in ([probes.USER], [{"role": "system", "content": probes.SYSTEM}, probes.USER]):
            one = rendered([*messages], probes.TOOLS)
            other = rendered([*messages], others)
            head = commonprefix([one, other])
            tail = commonprefix([one[::-1], other[::-1]])[::-1]
            texts += [head, tail, rendered([*messages], None)]
            if one != other:
                before = self._WORDS.split(head)[-1]
                after = self._WORDS.split(tail)[0]
                self._around_tools |= {(before[-self._ANCHOR :], after[: self._ANCHOR])} if before else set()
        lines = {line.strip() for line in self._WORDS.sub("\n", "\n".join(texts)).splitlines()}
        self._lines = sorted((line for line in lines if len(line) > self._ANCHOR), key=len, reverse=True)

    def strip(self, turn: Turn) -> str:
        text = turn.text
        for before, after in sorted(self._around_tools):
            head, found, rest = text.partition(before)
            # A user's own text follows the definitions and may hold anything, so there the first end is taken.
            pattern = rf".*?(?={re.escape(after)}(?!\{{))" if turn.role == "user" else rf".*(?={re.escape(after)})"
            if found and (tools := re.match(pattern, rest, re.DOTALL)):
                text = head + before + rest[tools.end() :]
        for line in self._lines:
            text = text.replace(line, "")
        return text


def unpadded(tokens: Sequence[int], pad_id: int | None) -> list[int]:
    """A row less the run of pads at its left, for when there is no attention mask to go by."""
    return list(itertools.dropwhile(lambda token: token == pad_id, tokens))
