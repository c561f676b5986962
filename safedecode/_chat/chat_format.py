"""A tokenizer's chat format, learnt from its own template."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from safedecode._base import SchemaError
from safedecode._reading import markers
from safedecode._reading.markers import CONTROL, TAG, Markers, ReplyFormat, trimmed
from safedecode._vocabulary import REPLY_MARKER, Vocabulary
from .call_syntax import HERMES, CallSyntax, SyntaxLearner
from .probes import ASKED, REASONING_KEYS, TOOLS, USER, Cutter, Probes, gap
from .template import Message, Template
from .turns import KNOWN_TURNS, LABELLED_TURNS, TurnFormat, TurnHeader, TurnLearner, TurnSpan

_KNOWN_TEXT = "".join(text for family in markers.KNOWN for text in family)
_KNOWN_THINKING = [
    trimmed(text) for family in markers.KNOWN_REASONING for text in family[:2] if not family.content_opener
]


class ChatFormat:
    """How turns, tool results, reasoning and tool calls begin and end."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        sources = vocabulary.templates or {"default": ""}
        self._probes = {name: Probes(Template(text, vocabulary.template_variables)) for name, text in sources.items()}
        probed = list(self._probes.values()) if vocabulary.templates else []
        declared = list(_declared_markers(vocabulary.response_template))
        written = "".join([*(probes.template.source + probes.rendered for probes in probed), *map("".join, declared)])
        names = {token: vocabulary.piece(token).decode(errors="replace") for token in vocabulary.special}
        sought = written + _KNOWN_TEXT + "".join(vocabulary.template_variables.values())
        controls = {token: name for token, name in names.items() if name.strip() and name in sought}
        self._pieces = {token: (CONTROL + name).encode() for token, name in controls.items()}

        cutter = Cutter(controls.values())
        learner = TurnLearner(cutter)
        own: list[Markers] = []
        self._reply_starts = [_reply_start(probes, cutter) for probes in probed]
        for probes, start in zip(probed, self._reply_starts, strict=True):
            family = _learn_markers(probes, cutter, start)
            own += [family, _last_end(probes, cutter)]
            learner.learn(probes, start, family)
        self.reply = _reply_format([*own, *declared], written, controls)
        self._turns = learner.turn_format(self.reply.marked(self.reply.reasoning_closer))

        self.call_syntax: CallSyntax | None = None
        self._refusal = ""
        try:
            self.call_syntax = SyntaxLearner(
                self.probes(), cutter, self.reply, lambda each: self.reply_of(each, TOOLS)
            ).learn()
        except SchemaError as error:
            self._refusal = str(error)
        if self.call_syntax and (borders := self.call_syntax.value_borders()):
            self.reply.value_start, self.reply.value_end = borders

        bos, eos = (cutter.pattern(vocabulary.template_variables.get(name, "")) for name in ("bos_token", "eos_token"))
        self._beginning = re.compile(f"(?:{bos})?")
        self._documents = TurnFormat([TurnHeader("user", eos)] if eos else [], {})
        shown = self._shown_markers()
        # The control tokens that a reply's text leaves out.
        self.silent = frozenset(t for t, name in names.items() if name not in shown and not REPLY_MARKER.search(name))
        # Those of them that the template writes, or that begin or end a text.
        self.turn_controls = self.silent.intersection(controls)

    @staticmethod
    def of(vocabulary: Vocabulary) -> "ChatFormat":
        return vocabulary.table(ChatFormat)

    @property
    def reasoning_markers(self) -> tuple[str, str]:
        """The texts before and after reasoning: the template's, or else the usual ones."""
        reply = self.reply
        if reply.reasoning_closer:
            return reply.reasoning_opener, reply.reasoning_closer + reply.content_opener
        return "<think>\n", "\n</think>\n\n"

    def require_call_syntax(self) -> CallSyntax:
        if self.call_syntax is None:
            raise SchemaError(self._refusal)
        return self.call_syntax

    def render(
        self, messages: Sequence[Message], tools: Sequence[Message] | None = None, generation_prompt: bool = False
    ) -> str | None:
        """Messages in the usual shape, as the template writes them. None if there is no template, or it refuses."""
        options = {"tools": tools} if tools else {}
        probes = self.probes(with_tools=bool(tools))
        return probes.render(messages, generation_prompt=generation_prompt, **options) or None

    def probes(self, *, with_tools: bool = True) -> Probes:
        """The probes of the template that renders a request with tools, or without."""
        first = next(iter(self._probes.values()))
        return self._probes.get("tool_use", first) if with_tools else first

    def with_calls_as_text(self, message: Message) -> dict[str, Any]:
        """Where the template leaves out `tool_calls`, the content has to hold them."""
        syntax = self.call_syntax or HERMES
        content = message["content"]
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
        if not calls or self.probes().renders_calls or not isinstance(content, str):
            return dict(message)
        is_there = len(syntax.read(content)) == len(calls) and syntax.read(content) == syntax.read(syntax.write(calls))
        return {**message, "content": content if is_there else "\n".join(filter(None, [content, syntax.write(calls)]))}

    def adapt(self, message: Message) -> dict[str, Any]:
        """A message in the usual shape, as the template takes it."""
        return self.probes(with_tools="tool_calls" in message).shape.adapt(self.with_calls_as_text(message))

    def reply_of(self, message: Message, tools: Sequence[Message] | None = None) -> str | None:
        """What the model itself would write for an assistant's message: after the header, less the turn's end."""
        text = gap(self.render([USER, message], tools) or "", ASKED)
        if text is None:
            return None
        start = max(filter(text.startswith, self._reply_starts), key=len, default="")
        return self._turns.without_end("assistant", self.reply.marked(text.removeprefix(start))).replace(CONTROL, "")

    def marked_pieces(self, tokens: Iterable[int]) -> list[bytes]:
        """The bytes of each token, with `CONTROL` before a control token's."""
        marked = self._pieces.get
        piece = self._vocabulary.piece
        return [marked(token) or piece(token) for token in tokens]

    def marked_bytes(self, tokens: Iterable[int]) -> bytes:
        """Joins `marked_pieces`. Where ordinary tokens spell `CONTROL`, it is replaced by a character of its size."""
        runs = []
        for is_control, run in itertools.groupby(tokens, self._pieces.__contains__):
            data = b"".join(self.marked_pieces(run))
            runs.append(data if is_control else data.replace(CONTROL.encode(), "\ufffd".encode()))
        return b"".join(runs)

    def split(self, marked: str) -> list[TurnSpan]:
        """The turns of a prompt. The last is its open end, which the reply continues."""
        beginning = self._beginning.match(marked)
        start = beginning.end() if beginning else 0
        turns = self._family_of(marked, start, [*KNOWN_TURNS, LABELLED_TURNS])
        return turns.split(marked, start, "system") if turns else self._documents.split(marked, start, "user")

    def has_header(self, tokens: Iterable[int]) -> bool:
        marked = self.marked_bytes(tokens).decode(errors="replace")
        formats = [self._turns] if self._vocabulary.templates else KNOWN_TURNS
        return any(turns.first_header(marked) for turns in formats)

    def _family_of(self, text: str, start: int, known: list[TurnFormat]) -> TurnFormat | None:
        """The turn format of a prompt: the template's, or else that of its first header which stands in no sentence."""
        if self._turns.first_header(text):
            return self._turns
        firsts = [(header.start(), turns) for turns in known if (header := turns.first_header(text))]
        apart = [(at, turns) for at, turns in firsts if not text[start:at].strip() or text[at - 1] not in " `'\"("]
        return min(apart, key=lambda first: first[0])[1] if apart else None

    def _shown_markers(self) -> str:
        """A text with every marker that a reply keeps, so that it can be read again.

        In a call that is more than an opener and a closer.
        """
        reply = self.reply
        header = reply.content_opener if self._turns.joins_replies else ""
        call = self.reply_of(self.with_calls_as_text(self.probes().calling()), TOOLS) or ""
        return reply.reasoning_opener + reply.reasoning_closer + header + call


def _reply_format(own: list[Markers], written: str, controls: dict[int, str]) -> ReplyFormat:
    """Sorts the known markers into the model's own and foreign ones, and returns the format with both.

    A marker is the model's own if its template or its control tokens have it. Where it has none for reasoning, or none
    for calls, it may have been asked to use another family's.
    """

    def is_own(marker: str) -> bool:
        return trimmed(marker) in written or any(tag in controls.values() for tag in markers.TAG.findall(marker)[:1])

    reasons = any(family.reasoning_closer for family in own)
    calls = any(family.call_opener for family in own)
    if not reasons:
        known = markers.KNOWN_REASONING
        own += [family for family in known if is_own(family.reasoning_closer) and is_own(family.reasoning_opener)]
    own += [family for family in markers.KNOWN_CALLS if is_own(family.call_opener)]
    foreign: list[Markers] = []
    if not any(family.reasoning_closer for family in own):
        foreign += markers.KNOWN_REASONING
    if not calls:
        foreign += markers.KNOWN_CALLS
    foreign += markers.KNOWN_ENDS
    return ReplyFormat(own, foreign, controls)


def _reply_start(probes: Probes, cutter: Cutter) -> str:
    """What stands between a user's text and every kind of reply: the end of that turn, and the reply's header."""
    start = probes.user_to_answer or ""
    for other in (probes.user_to_last_answer, probes.user_to_thought, probes.user_to_call, *probes.generation_prompts):
        shared = cutter.common_start(start, other or "")
        # A gap that parts from the others before it says whose turn is next has some other turn in it.
        if shared.strip() not in (probes.answer_to_user or ""):
            start = shared
    # A tag that follows the header's last, and that other turns have too, begins the reply's first marker.
    tags = list(cutter.tag.finditer(start))[-2:]
    if len(tags) == 2 and start.endswith(tags[0][0] + tags[1][0]) and tags[1][0] in (probes.answer_to_user or ""):
        start = start[: tags[0].end()]
    # Some templates open a reasoning block in every reply, if only an empty one.
    if start != probes.user_to_answer and start.strip() == (probes.user_to_thought or "").strip():
        shorter = start.removesuffix(cutter.distinct_end(start, [probes.answer_to_user, probes.thought_to_answer]))
        start = shorter if shorter.strip() not in (probes.answer_to_user or "") else start
    return start[: min((start.index(text) for text in _KNOWN_THINKING if text in start), default=None)]


def _learn_markers(probes: Probes, cutter: Cutter, start: str) -> Markers:
    def in_reply(text: str | None) -> str:
        return text.removeprefix(start) if text and text.startswith(start) else ""

    before_answer = in_reply(probes.user_to_answer)
    prompts = [in_reply(prompt) for prompt in probes.generation_prompts]
    opener, closer = _reasoning(probes, cutter, in_reply(probes.user_to_thought), prompts)
    content_opener = _after_reasoning(before_answer, closer)
    if probes.thought_to_answer:
        content_opener = cutter.common_end(probes.thought_to_answer, before_answer)
        if cutter.tag.search(closer.removesuffix(content_opener)):
            closer = closer.removesuffix(content_opener)
        else:
            content_opener = ""
    content_opener = content_opener if content_opener.strip() else ""
    turn_end = cutter.distinct_start(probes.after_answer or "", [closer])
    family = Markers(opener, closer, content_opener, turn_end=turn_end)
    before_name = _after_reasoning(in_reply(probes.user_to_call), closer).removeprefix(content_opener)
    return _with_calls(family, probes, cutter, before_name)


def _last_end(probes: Probes, cutter: Cutter) -> Markers:
    """The marker that ends a user's turn, if it has a control token.

    A reply's end may have several parts, and this is the last of them.
    """
    end = cutter.distinct_start(probes.after_user or "", [probes.thought_to_answer])
    return Markers(turn_end=end if cutter.has_control(end) else "")


def _reasoning(probes: Probes, cutter: Cutter, before_thought: str, prompts: list[str]) -> tuple[str, str]:
    opener = before_thought if before_thought.strip() else next((text for text in prompts if text.strip()), "")
    closer = probes.thought_to_answer or cutter.distinct_start(probes.thought_to_call or "", [])
    if opener and closer.strip():
        return opener, closer
    # The template drops old reasoning, but its generation prompt opens a block, or writes an empty one.
    for prompt in prompts:
        tags = list(cutter.tag.finditer(prompt))
        if len(tags) == 2 and not (inside := prompt[tags[0].end() : tags[1].start()]).strip():
            # Of two line ends, one is the closer's: closed in mid-line, a model takes its turn to be over.
            return prompt[: tags[0].end()] + inside[:1], inside[1:][-1:] + prompt[tags[1].start() :]
        if (
            len(tags) == 1
            and (closer := tags[0][0].replace("<", "</", 1)) != tags[0][0]
            and closer in probes.template.source
        ):
            return prompt, "\n" + closer + "\n\n"
    return "", ""


def _after_reasoning(text: str, closer: str) -> str:
    for marker in filter(None, (closer.strip(), *_KNOWN_THINKING)):
        text = text.rpartition(marker)[2]
    return text


def _with_calls(family: Markers, probes: Probes, cutter: Cutter, before_name: str) -> Markers:
    plain = [probes.user_to_answer, probes.after_answer, probes.thought_to_answer, probes.user_to_thought]
    # An empty content may be closed before the calls begin.
    before_name = before_name.removeprefix(cutter.common_start(before_name, probes.after_answer or ""))
    if not TAG.search(cutter.distinct_start(before_name, plain)):
        cutter = Cutter(())  # a control token in no tag's shape is only a namespace, which every tag of a call has
    opener = cutter.distinct_start(before_name, plain).lstrip()
    if not opener:
        # With no tag it must still be unlike prose: `<function=`, `functools[`, or a part of a header.
        opener = before_name.partition("{")[0]
        if not (re.search(r"<\w|\w\[", opener) or (family.content_opener and "=" in opener)):
            return family
    tail = probes.after_call or ""
    tail = tail.partition(family.turn_end.strip())[0] if family.turn_end else tail
    # The closer is the tag of the opener's name, or else the last marker that only calls have.
    name = re.findall(r"\w+", opener.split()[0])
    mirrors = (tag for tag in cutter.tag.findall(tail) if re.findall(r"\w+", tag) == name)
    last = cutter.distinct_start(cutter.distinct_end(cutter.through_last_tag(tail), plain), plain)
    return family._replace(call_opener=opener, call_closer=next(mirrors, last))


def _declared_markers(response_template: Mapping[str, Any]) -> Iterator[Markers]:
    """Yields the markers that a tokenizer's `response_template` gives as plain text."""
    for name, field in response_template.get("fields", {}).items():
        closer = next(_anchors(field, "close"), "")
        for opener in _anchors(field, "open"):
            if name in REASONING_KEYS and closer:
                yield Markers(opener, closer)
            elif name == "tool_calls":
                yield Markers(call_opener=opener, call_closer=closer)


def _anchors(field: Mapping[str, Any], side: str) -> Iterator[str]:
    given = field.get(side, [])
    yield from [given] if isinstance(given, str) else given
    # Of a pattern, the plain text that it begins with.
    pattern = field.get(f"{side}_pattern", "").removeprefix(r"\s*")
    plain = re.match(r"(?:[^\\()\[\]{}|.*+?^$]|\\\W)*(?![*+?{|])", pattern)
    if plain and re.search(r"\w", text := re.sub(r"\\(\W)", r"\1", plain[0])):
        yield text
