"""A tokenizer's chat format, learnt from its own template."""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from safedecode._base.forking import Shared
from safedecode._chat import probes
from safedecode._chat.cutting import Cutter
from safedecode._chat.probes import Gaps, gap
from safedecode._chat.reply_markers import declared_markers, last_end, learn_markers, reply_start
from safedecode._chat.template import Message, Template
from safedecode._chat.turn_headers import TurnLearner
from safedecode._chat.turns import KNOWN_TURNS, LABELLED_TURNS, TurnFormat, TurnHeader, TurnSpan
from safedecode._reading import markers
from safedecode._reading.markers import CONTROL, Markers, ReplyFormat, trimmed
from safedecode._vocabulary import REPLY_MARKER, Vocabulary

_KNOWN_TEXT = "".join(text for family in markers.KNOWN for text in family)


class ChatFormat(Shared):
    """How turns, tool results, reasoning and tool calls begin and end."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._templates = {
            name: Template(source, vocabulary.template_variables) for name, source in vocabulary.templates.items()
        }
        probed = [Gaps(template) for template in self._templates.values()]
        declared = list(declared_markers(vocabulary.response_template))
        written = "".join([*(gaps.source + gaps.rendered for gaps in probed), *map("".join, declared)])
        names = {token: vocabulary.piece(token).decode(errors="replace") for token in vocabulary.special}
        sought = written + _KNOWN_TEXT + "".join(vocabulary.template_variables.values())
        controls = {token: name for token, name in names.items() if name.strip() and name in sought}
        self._pieces = {token: (CONTROL + name).encode() for token, name in controls.items()}

        cutter = Cutter(controls.values())
        learner, own = TurnLearner(cutter), list[Markers]()
        self._reply_starts = [reply_start(gaps, cutter) for gaps in probed]
        for gaps, start in zip(probed, self._reply_starts, strict=True):
            family = learn_markers(gaps, cutter, start)
            own += [family, last_end(gaps, cutter)]
            learner.learn(gaps, start, family)
        self.reply = _reply_format([*own, *declared], written, controls)
        self._turns = learner.turn_format(self.reply.marked(self.reply.reasoning_closer))

        bos, eos = (cutter.pattern(vocabulary.template_variables.get(name, "")) for name in ("bos_token", "eos_token"))
        self._beginning = re.compile(f"(?:{bos})?")
        self._documents = TurnFormat([TurnHeader("user", eos)] if eos else [], {})
        shown = self._shown_markers()
        # The control tokens that a reply's text leaves out.
        self.silent = frozenset(t for t, name in names.items() if name not in shown and not REPLY_MARKER.search(name))

    @staticmethod
    def of(vocabulary: Vocabulary) -> "ChatFormat":
        return vocabulary.table(ChatFormat)

    @cached_property
    def reasoning_key(self) -> str:
        """The key of an assistant's message that the template reads its reasoning from."""
        sources = "".join(template.source for template in self._templates.values())
        read = (key for key in probes.REASONING_KEYS if re.search(rf"""[.'"]{key}\b""", sources))
        return next(read, probes.REASONING_KEYS[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatFormat.of, (self._vocabulary,)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] | None = None,
        generation_prompt: bool = False,
        **variables: Any,
    ) -> str | None:
        """A conversation as the template writes it. None if there is no template, or it refuses."""
        first = next(iter(self._templates.values()), None)
        template = self._templates.get("tool_use", first) if tools else first
        return template.render(messages, tools, generation_prompt, **variables) if template else None

    def reply_of(self, message: Message, tools: Sequence[Message] | None = None) -> str | None:
        """What the model itself would write for an assistant's message: after the header, less the turn's end."""
        text = gap(self.render([probes.USER, message], tools) or "", probes.ASKED)
        if text is None:
            return None
        start = max(filter(text.startswith, self._reply_starts), key=len, default="")
        return self._turns.without_end("assistant", self.reply.marked(text.removeprefix(start))).replace(CONTROL, "")

    def marked_pieces(self, tokens: Iterable[int]) -> list[bytes]:
        """The bytes of each token, with `CONTROL` before a control token's."""
        marked, piece = self._pieces.get, self._vocabulary.piece
        return [marked(token) or piece(token) for token in tokens]

    def split(self, marked: str) -> list[TurnSpan]:
        """The turns of a prompt. The last is its open end, which the reply continues."""
        beginning = self._beginning.match(marked)
        start = beginning.end() if beginning else 0
        turns = self._family_of(marked, start, [*KNOWN_TURNS, LABELLED_TURNS])
        return turns.split(marked, start, "system") if turns else self._documents.split(marked, start, "user")

    def has_header(self, tokens: Iterable[int]) -> bool:
        marked = b"".join(self.marked_pieces(tokens)).decode(errors="replace")
        return any(turns.first_header(marked) for turns in ([self._turns] if self._templates else KNOWN_TURNS))

    def _family_of(self, text: str, start: int, known: list[TurnFormat]) -> TurnFormat | None:
        """A prompt has one family: the template's, or else that of its first header which stands in no sentence."""
        if self._turns.first_header(text):
            return self._turns
        firsts = [(header.start(), turns) for turns in known if (header := turns.first_header(text))]
        apart = [(at, turns) for at, turns in firsts if not text[start:at].strip() or text[at - 1] not in " `'\"("]
        return min(apart, key=lambda first: first[0])[1] if apart else None

    def _shown_markers(self) -> str:
        """A reply's text keeps what it takes to read it again, which in a call is more than an opener and a closer."""
        reply = self.reply
        header = reply.content_opener if self._turns.joins_replies else ""
        return (
            reply.reasoning_opener + reply.reasoning_closer + header + (self.reply_of(probes.CALL, probes.TOOLS) or "")
        )


def _reply_format(own: list[Markers], written: str, controls: dict[int, str]) -> ReplyFormat:
    """Known markers are the model's own if its template or its control tokens have them.

    Where it has none for reasoning, or none for calls, it may have been asked to use another family's.
    """

    def is_own(marker: str) -> bool:
        return trimmed(marker) in written or any(tag in controls.values() for tag in markers.TAG.findall(marker)[:1])

    reasons, calls = any(family.reasoning_closer for family in own), any(family.call_opener for family in own)
    if not reasons:
        own += [
            family
            for family in markers.KNOWN_REASONING
            if is_own(family.reasoning_closer) and is_own(family.reasoning_opener)
        ]
    own += [family for family in markers.KNOWN_CALLS if is_own(family.call_opener)]
    foreign = markers.KNOWN_REASONING * (not any(family.reasoning_closer for family in own))
    return ReplyFormat(own, [*foreign, *markers.KNOWN_CALLS * (not calls), *markers.KNOWN_ENDS], controls)
