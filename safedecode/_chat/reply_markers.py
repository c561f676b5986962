"""Learns how a reply's parts begin and end, from the gaps of a template or from a `response_template`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from safedecode._chat.cutting import Cutter
from safedecode._chat.probes import REASONING_KEYS, Gaps
from safedecode._reading.markers import KNOWN_REASONING, Markers, trimmed

_KNOWN_THINKING = [trimmed(text) for family in KNOWN_REASONING for text in family[:2] if not family.content_opener]


def reply_start(gaps: Gaps, cutter: Cutter) -> str:
    """What stands between a user's text and every kind of reply: the end of that turn, and the reply's header."""
    start = gaps.user_to_answer or ""
    for other in (gaps.user_to_last_answer, gaps.user_to_thought, gaps.user_to_call, *gaps.generation_prompts):
        shared = cutter.common_start(start, other or "")
        # A gap that parts from the others before it says whose turn is next has some other turn in it.
        if shared.strip() not in (gaps.answer_to_user or ""):
            start = shared
    # A tag that follows the header's last, and that other turns have too, begins the reply's first marker.
    tags = list(cutter.tag.finditer(start))[-2:]
    if len(tags) == 2 and start.endswith(tags[0][0] + tags[1][0]) and tags[1][0] in (gaps.answer_to_user or ""):
        start = start[: tags[0].end()]
    # Some templates open a reasoning block in every reply, if only an empty one.
    if start != gaps.user_to_answer and start.strip() == (gaps.user_to_thought or "").strip():
        shorter = start.removesuffix(cutter.telling_end(start, [gaps.answer_to_user, gaps.thought_to_answer]))
        start = shorter if shorter.strip() not in (gaps.answer_to_user or "") else start
    return start[: min((start.index(text) for text in _KNOWN_THINKING if text in start), default=None)]


def learn_markers(gaps: Gaps, cutter: Cutter, start: str) -> Markers:
    def in_reply(text: str | None) -> str:
        return text.removeprefix(start) if text and text.startswith(start) else ""

    before_answer = in_reply(gaps.user_to_answer)
    prompts = [in_reply(prompt) for prompt in gaps.generation_prompts]
    opener, closer = _reasoning(gaps, cutter, in_reply(gaps.user_to_thought), prompts)
    content_opener = _after_reasoning(before_answer, closer)
    if gaps.thought_to_answer:
        content_opener = cutter.common_end(gaps.thought_to_answer, before_answer)
        if cutter.tag.search(closer.removesuffix(content_opener)):
            closer = closer.removesuffix(content_opener)
        else:
            content_opener = ""
    content_opener = content_opener if content_opener.strip() else ""
    turn_end = cutter.telling_start(gaps.after_answer or "", [closer])
    family = Markers(opener, closer, content_opener, turn_end=turn_end)
    before_name = _after_reasoning(in_reply(gaps.user_to_call), closer).removeprefix(content_opener)
    return _with_calls(family, gaps, cutter, before_name)


def last_end(gaps: Gaps, cutter: Cutter) -> Markers:
    """A reply's end may have several parts, the last of which a user's turn has too."""
    end = cutter.telling_start(gaps.after_user or "", [gaps.thought_to_answer])
    return Markers(turn_end=end if cutter.has_control(end) else "")


def _reasoning(gaps: Gaps, cutter: Cutter, before_thought: str, prompts: list[str]) -> tuple[str, str]:
    opener = before_thought if before_thought.strip() else next((text for text in prompts if text.strip()), "")
    closer = gaps.thought_to_answer or cutter.telling_start(gaps.thought_to_call or "", [])
    if opener and closer.strip():
        return opener, closer
    # The template drops old reasoning, but its generation prompt opens a block, or writes an empty one.
    for prompt in prompts:
        tags = list(cutter.tag.finditer(prompt))
        if len(tags) == 2 and not prompt[tags[0].end() : tags[1].start()].strip():
            return prompt[: tags[0].end()] + prompt[tags[0].end() : tags[1].start()][:1], prompt[tags[1].start() :]
        if len(tags) == 1 and (closer := tags[0][0].replace("<", "</", 1)) != tags[0][0] and closer in gaps.source:
            return prompt, "\n" + closer + "\n\n"
    return "", ""


def _after_reasoning(text: str, closer: str) -> str:
    for marker in filter(None, (closer.strip(), *_KNOWN_THINKING)):
        text = text.rpartition(marker)[2]
    return text


def _with_calls(family: Markers, gaps: Gaps, cutter: Cutter, before_name: str) -> Markers:
    plain = [gaps.user_to_answer, gaps.after_answer, gaps.thought_to_answer, gaps.user_to_thought]
    # An empty content may be closed before the calls begin.
    before_name = before_name.removeprefix(cutter.common_start(before_name, gaps.after_answer or ""))
    opener = cutter.telling_start(before_name, plain).lstrip()
    if not opener:
        # With no tag it must still be unlike prose: `<function=`, `functools[`, or a part of a header.
        opener = before_name.partition("{")[0]
        if not (re.search(r"<\w|\w\[", opener) or (family.content_opener and "=" in opener)):
            return family
    tail = gaps.after_call or ""
    tail = tail.partition(family.turn_end.strip())[0] if family.turn_end else tail
    # The closer is the tag of the opener's name, or else the last marker that only calls have.
    name = re.findall(r"\w+", opener.split()[0])
    mirrors = (tag for tag in cutter.tag.findall(tail) if re.findall(r"\w+", tag) == name)
    closer = next(mirrors, "") or cutter.telling_start(cutter.telling_end(cutter.through_last_tag(tail), plain), plain)
    return family._replace(call_opener=opener, call_closer=closer)


def declared_markers(response_template: Mapping[str, Any]) -> Iterator[Markers]:
    """Those that a tokenizer's `response_template` gives as plain text."""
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
