"""An audit as text and as an HTML page. Both show the same sentences and tables."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from safedecode._report.audit import Audit, Case
from safedecode._report.audit_replay import Finding
from safedecode._report.page import template
from safedecode._report.text import quoted, visible

_ROWS = 12  # of a table that could go on
_LONGEST_LABEL = 40
_LEAD_IN, _EXCERPT, _LONGEST_TEXT = 300, 1200, 50_000  # characters of a reply on the page
_PENALTIES = ("policy", "transformers")
_KINDS = {
    "json": "JSON syntax and keys",
    "code": "code",
    "syntax": "punctuation and markup",
    "key": "keys of records",
    "number": "numbers",
    "name": "names from the prompt",
    "copy": "copies from the prompt",
    "label": "labels",
    "stopword": "function words",
    "word_piece": "pieces of words",
    "special": "control tokens",
    "content": "content words",
}


class Section(NamedTuple):
    title: str
    note: str
    headings: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]


def _headlines(data: dict[str, Any]) -> Iterator[str]:
    looping, wasted, guard = data["looping_replies"], data["wasted_tokens"], data["guard"]
    yield f"Replies that loop: {looping:,} of {data['replies']:,} ({_share(looping, data['replies'])})."
    yield f"Tokens wasted in loops: {wasted:,} of {data['tokens']:,} ({_share(wasted, data['tokens'])})."
    if data["rewound_replies"]:
        yield f"Replies from which a loop had already been rewound: {data['rewound_replies']:,}."
    if guard is None:
        yield "The loop guard is off in this policy."
    else:
        after = f", with {guard['tokens_after']:,} tokens still to come" if guard["replies"] else ""
        yield f"Replies in which the guard would have acted: {guard['replies']:,}{after}."


def _subject(data: dict[str, Any]) -> str:
    options = ", ".join(f"{name}={value!s:.{_LONGEST_LABEL}}" for name, value in data["policy"].items())
    return visible(f"Tokenizer: {data['model']}. Policy: {options or 'the default'}.", keep="")


def _sections(data: dict[str, Any]) -> list[Section]:
    loops = [
        (_label(reply), *(_count(reply[name]) for name in ("tokens", "wasted_tokens", "guard_token")))
        for reply in data["looping"][:_ROWS]
    ]
    words = [
        (quoted(word["word"]), _count(word["times"]), _count(word["replies"]), f"{word['loss'] / word['times']:.2f}")
        for word in data["words"][:_ROWS]
    ]
    kinds = [
        (_KINDS.get(kind, kind), _count(of["tokens"]), *(_share(of[one], of["tokens"]) for one in _PENALTIES))
        for kind, of in sorted(data["kinds"].items(), key=lambda item: [*_KINDS, item[0]].index(item[0]))
    ]
    sections = [
        Section(
            "Longest loops",
            "A loop is wasted from its first needless copy on. The last column is the token at which the guard acts.",
            ("reply", "tokens", "wasted", "guard at"),
            loops,
        ),
        Section(
            "Words that the policy would tax most",
            "Outside loops, by logits lost in all. Those that must repeat belong in exempt.",
            ("word", "times", "replies", "mean loss"),
            words,
        ),
        Section(
            "Tokens whose score would be lowered",
            "transformers' repetition_penalty, at any strength, lowers each token that the prompt or reply has had.",
            ("kind", "tokens", "policy", "transformers"),
            kinds,
        ),
    ]
    return [section for section in sections if section.rows]


def _label(origin: dict[str, Any]) -> str:
    name = f", id {json.dumps(origin['id'], ensure_ascii=False):.{_LONGEST_LABEL}}" if "id" in origin else ""
    return visible(f"line {origin['line']}{name}")


def _count(number: int | None) -> str:
    return "-" if number is None else f"{number:,}"


def _share(part: int, whole: int) -> str:
    return "0%" if not part else "<0.1%" if part * 1000 < whole else f"{part / whole:.1%}"


def audit_view(audit: Audit) -> Group:
    data = audit.data()
    parts: list[RenderableType] = [Text(_subject(data), "dim"), *map(Text, _headlines(data))]
    for section in _sections(data):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for at, heading in enumerate(section.headings):
            table.add_column(heading, justify="right" if at else "left", overflow="fold")
        for row in section.rows:
            table.add_row(*map(Text, row))
        parts += [Text(f"\n{section.title}", "bold"), Text(section.note, "dim"), table]
    return Group(*parts)


def audit_page(audit: Audit) -> str:
    data = audit.data()
    return template("audit.html").render(
        subject=_subject(data),
        headlines=list(_headlines(data)),
        sections=_sections(data),
        cases=list(map(_case, audit.worst)),
        bad_lines=data["bad_lines"],
        errors=[visible(f"line {error['line']}: {error['error']}") for error in data["errors"]],
    )


def _case(case: Case) -> dict[str, Any]:
    finding, prompt = case.finding, case.entry.prompt
    facts = [f"{finding.tokens:,} tokens"]
    facts += [f"{finding.wasted_tokens:,} wasted"] if finding.loops else []
    facts += [] if finding.guard_token is None else [f"the guard acts at token {finding.guard_token:,}"]
    longest = max(finding.loops, key=lambda loop: loop.end - loop.start, default=None)
    heaviest = max(finding.taxes, key=lambda tax: tax.loss).start if finding.taxes else 0
    start = max((longest.start if longest else finding.guard_offset or heaviest) - _LEAD_IN, 0)
    is_partial = start > 0 or len(finding.text) > _EXCERPT
    return {
        "label": _label(case.entry.origin),
        "facts": [*facts, f"{len(finding.taxes):,} taxed"],
        "prompt": visible(("…" if len(prompt) > _LEAD_IN else "") + prompt[-_LEAD_IN:]),
        "excerpt": list(_runs(finding, start, start + _EXCERPT)),
        "whole": list(_runs(finding, 0, _LONGEST_TEXT)) if is_partial else [],
    }


def _runs(finding: Finding, start: int, end: int) -> Iterator[tuple[str, str]]:
    """That part of the reply, as runs of text with the class that marks each."""
    text, marks = finding.text[:end], [""] * min(end, len(finding.text))
    for mark, spans in (("taxed", finding.taxes), ("loop", finding.loops)):
        for span in spans:
            marks[span.start : span.end] = [mark] * len(text[span.start : span.end])
    guard = finding.guard_offset
    yield from [("cut", "…")] if start else []
    for (mark, _), run in itertools.groupby(range(start, len(text)), lambda at: (marks[at], at == guard)):
        places = list(run)
        yield from [("guard", "")] if places[0] == guard else []
        yield mark, visible(text[places[0] : places[-1] + 1])
    yield from [("cut", "…")] if end < len(finding.text) else []
