"""What `safedecode audit` has found, and its views. It keeps totals, figures for each loop, and the worst texts."""

import heapq
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from .audit_replay import Finding, LogEntry
from .explanation import template
from .text import quoted, visible

WORST_REPLIES = 20
TOP_WORDS = 30
LISTED_BAD_LINES = 20
_ROWS = 12  # of a table that could go on
_LONGEST_LABEL = 40
# In characters of a reply on the page.
_LEAD_IN = 300
_EXCERPT = 1200
_LONGEST_TEXT = 50_000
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
    "working": "working",
    "stopword": "function words",
    "word_piece": "pieces of words",
    "special": "control tokens",
    "content": "content words",
}


class Case(NamedTuple):
    rank: tuple[float, ...]  # the higher, the worse
    entry: LogEntry
    finding: Finding


@dataclass
class Audit:
    model: str
    policy: dict[str, Any]
    has_guard: bool
    replies: int = 0
    tokens: int = 0
    rewound_replies: int = 0
    bad_lines: int = 0
    errors: list[dict[str, Any]] = field(default_factory=list)
    looping: list[dict[str, Any]] = field(default_factory=list)  # replies that loop, or on which the guard would act
    _worst: list[Case] = field(default_factory=list)  # a heap
    _kinds: Counter[str] = field(default_factory=Counter)
    _lowered_kinds: Counter[str] = field(default_factory=Counter)
    _repeated_kinds: Counter[str] = field(default_factory=Counter)
    _word_times: Counter[str] = field(default_factory=Counter)
    _word_replies: Counter[str] = field(default_factory=Counter)
    _word_losses: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, entry: LogEntry, finding: Finding) -> None:
        self.replies += 1
        self.tokens += finding.tokens
        self.rewound_replies += entry.was_rewound
        self._kinds.update(finding.kinds)
        self._lowered_kinds.update(finding.lowered_kinds)
        self._repeated_kinds.update(finding.repeated_kinds)
        words = list(finding.lowered_words())
        self._word_times.update(word for word, _ in words)
        self._word_replies.update({word for word, _ in words})
        for word, loss in words:
            self._word_losses[word] += loss
        is_guarded = finding.guard_token is not None
        if finding.loops or is_guarded:
            figures = ("tokens", "wasted_tokens", "guard_token", "guard_offset")
            loops = [asdict(loop) for loop in finding.loops]
            self.looping.append(entry.origin | {name: getattr(finding, name) for name in figures} | {"loops": loops})
        if finding.loops or is_guarded or words:
            rank = (finding.wasted_tokens, is_guarded, sum(loss for _, loss in words), -self.replies)
            push = heapq.heappush if len(self._worst) < WORST_REPLIES else heapq.heappushpop
            push(self._worst, Case(rank, entry, finding))

    def add_error(self, line: int, error: str) -> None:
        self.bad_lines += 1
        if len(self.errors) < LISTED_BAD_LINES:
            self.errors.append({"line": line, "error": error})

    @property
    def worst(self) -> list[Case]:
        """The replies that wasted most, and after them those that the policy would penalise most."""
        return sorted(self._worst, reverse=True)

    def data(self) -> dict[str, Any]:
        """The report, as `--json` prints it and the views read it."""
        guarded = [reply for reply in self.looping if reply["guard_token"] is not None]
        guard = {"replies": len(guarded), "tokens_after": sum(each["tokens"] - each["guard_token"] for each in guarded)}
        words = heapq.nlargest(TOP_WORDS, self._word_losses.items(), key=lambda item: item[1])
        times = self._word_times
        replies = self._word_replies
        return {
            "model": self.model,
            "policy": self.policy,
            "replies": self.replies,
            "tokens": self.tokens,
            "looping_replies": sum(bool(reply["loops"]) for reply in self.looping),
            "wasted_tokens": sum(reply["wasted_tokens"] for reply in self.looping),
            "rewound_replies": self.rewound_replies,
            "guard": guard if self.has_guard else None,
            "words": [
                {"word": word, "times": times[word], "replies": replies[word], "loss": round(loss, 2)}
                for word, loss in words
            ],
            "kinds": {
                kind: {"tokens": count, "policy": self._lowered_kinds[kind], "transformers": self._repeated_kinds[kind]}
                for kind, count in self._kinds.most_common()
            },
            "looping": sorted(self.looping, key=lambda reply: -reply["wasted_tokens"]),
            "bad_lines": self.bad_lines,
            "errors": self.errors,
        }


class Section(NamedTuple):
    title: str
    note: str
    headings: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]


def _headlines(data: dict[str, Any]) -> Iterator[str]:
    looping = data["looping_replies"]
    wasted = data["wasted_tokens"]
    guard = data["guard"]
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
            "A loop is wasted from its first redundant copy on. The last column is the token at which the guard acts.",
            ("reply", "tokens", "wasted", "guard at"),
            loops,
        ),
        Section(
            "Words that the policy would penalise most",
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
    turn = f", turn {origin['turn']}" if "turn" in origin else ""
    return visible(f"line {origin['line']}{name}{turn}")


def _count(number: int | None) -> str:
    return "-" if number is None else f"{number:,}"


def _share(part: int, whole: int) -> str:
    if not part:
        return "0%"
    if part * 1000 < whole:
        return "<0.1%"
    return f"{part / whole:.1%}"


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
    finding = case.finding
    prompt = case.entry.prompt
    facts = [f"{finding.tokens:,} tokens"]
    facts += [f"{finding.wasted_tokens:,} wasted"] if finding.loops else []
    facts += [] if finding.guard_token is None else [f"the guard acts at token {finding.guard_token:,}"]
    longest = max(finding.loops, key=lambda loop: loop.end - loop.start, default=None)
    heaviest = max(finding.lowered, key=lambda each: each.loss).start if finding.lowered else 0
    start = max((longest.start if longest else finding.guard_offset or heaviest) - _LEAD_IN, 0)
    is_partial = start > 0 or len(finding.text) > _EXCERPT
    return {
        "label": _label(case.entry.origin),
        "facts": [*facts, f"{len(finding.lowered):,} penalised"],
        "prompt": visible(("…" if len(prompt) > _LEAD_IN else "") + prompt[-_LEAD_IN:]),
        "excerpt": list(_runs(finding, start, start + _EXCERPT)),
        "whole": list(_runs(finding, 0, _LONGEST_TEXT)) if is_partial else [],
    }


def _runs(finding: Finding, start: int, end: int) -> Iterator[tuple[str, str]]:
    """That part of the reply, as runs of text with the class that marks each."""
    text = finding.text[:end]
    marks = [""] * min(end, len(finding.text))
    for mark, spans in (("penalised", finding.lowered), ("loop", finding.loops)):
        for span in spans:
            marks[span.start : span.end] = [mark] * len(text[span.start : span.end])
    guard = finding.guard_offset
    yield from [("cut", "…")] if start else []
    for (mark, _), run in itertools.groupby(range(start, len(text)), lambda at: (marks[at], at == guard)):
        places = list(run)
        yield from [("guard", "")] if places[0] == guard else []
        yield mark, visible(text[places[0] : places[-1] + 1])
    yield from [("cut", "…")] if end < len(finding.text) else []
