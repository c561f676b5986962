"""What `safedecode audit` has found so far. It keeps totals, a few figures for each loop, and only the worst texts."""

import heapq
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from safedecode._report.audit_replay import Finding, LogEntry

WORST_REPLIES = 20
TOP_WORDS = 30
LISTED_BAD_LINES = 20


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
    _taxed_kinds: Counter[str] = field(default_factory=Counter)
    _repeated_kinds: Counter[str] = field(default_factory=Counter)
    _word_times: Counter[str] = field(default_factory=Counter)
    _word_replies: Counter[str] = field(default_factory=Counter)
    _word_losses: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    def add(self, entry: LogEntry, finding: Finding) -> None:
        self.replies += 1
        self.tokens += finding.tokens
        self.rewound_replies += entry.was_rewound
        self._kinds.update(finding.kinds)
        self._taxed_kinds.update(finding.taxed_kinds)
        self._repeated_kinds.update(finding.repeated_kinds)
        words = list(finding.taxed_words())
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
        """Those that wasted most, and after them those that the policy would tax most."""
        return sorted(self._worst, reverse=True)

    def data(self) -> dict[str, Any]:
        """The report, as `--json` prints it and the views read it."""
        guarded = [reply for reply in self.looping if reply["guard_token"] is not None]
        guard = {
            "replies": len(guarded),
            "tokens_after": sum(reply["tokens"] - reply["guard_token"] for reply in guarded),
        }
        words = heapq.nlargest(TOP_WORDS, self._word_losses.items(), key=lambda item: item[1])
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
                {
                    "word": word,
                    "times": self._word_times[word],
                    "replies": self._word_replies[word],
                    "loss": round(loss, 2),
                }
                for word, loss in words
            ],
            "kinds": {
                kind: {"tokens": count, "policy": self._taxed_kinds[kind], "transformers": self._repeated_kinds[kind]}
                for kind, count in self._kinds.most_common()
            },
            "looping": sorted(self.looping, key=lambda reply: -reply["wasted_tokens"]),
            "bad_lines": self.bad_lines,
            "errors": self.errors,
        }
