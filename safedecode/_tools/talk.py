"""The mask while the model talks. It touches only the tokens that would open a call."""

import functools
from collections.abc import Callable

import numpy as np

from safedecode._base.adjustment import Mask
from safedecode._base.forking import Shared
from safedecode._schema import TokenTables
from safedecode._tools.grammar import Grammar
from safedecode._tools.masks import NEVER, Choices, Masker
from safedecode._tools.parts import Milestone
from safedecode._tools.pieces import Ids
from safedecode._tools.scanner import Scanner
from safedecode._tools.toolset import Toolset
from safedecode._vocabulary import Vocabulary

_KEPT_TOOLSETS = 8


class TalkMasker(Shared):
    def __init__(self, masker: Masker) -> None:
        self.masker = masker
        self._tables = masker.grammar.vocabulary.table(TokenTables)
        self.eos, self.blank = self._tables.mask_of(masker.grammar.eos_ids), self._tables.single_blank

    def __reduce__(self) -> tuple[object, ...]:
        return TalkMasker, (self.masker,)

    def without_eos(self, mask: Mask | None) -> Mask:
        return ~self.eos if mask is None else mask & ~self.eos

    def masks(self, scanner: Scanner, answers: Mask | None, room: int | None) -> tuple[Mask | None, Mask | None]:
        """With the budget aside, and within it. `answers` guides the talk; with no `room`, no call may be opened."""
        openers, ample = self._openers
        is_ample = room is not None and room > ample
        groups = [] if is_ample or scanner.opening() is not self.masker.grammar.opened else [openers]
        groups += [self.masker.choices(scanner.threads)] if scanner.threads else []
        leading = [thread for thread in scanner.threads if thread.is_leading and answers is not None]
        ways_in = self.masker.choices(leading) if leading else None

        def within(limit: int) -> Mask | None:
            banned = [
                np.setdiff1d(commits, _fitting(group, limit)) for group in groups if len(commits := group.commits)
            ]
            if not (ways_in or any(map(len, banned))):
                return answers
            mask = np.ones(self._tables.size, np.bool_) if answers is None else answers.copy()
            for tokens in banned:
                mask[tokens] = False
            if ways_in:
                mask[_fitting(ways_in, limit)] = True
            return mask

        fitting = within(room or 0)
        is_tight = room is not None and any((group.costs >= room).any() for group in groups)
        return within(NEVER) if is_tight else fitting, fitting

    @functools.cached_property
    def _openers(self) -> tuple[Choices, int]:
        """The tokens that hold a whole marker, and the room beyond which none of them needs masking."""
        masker, grammar = self.masker, self.masker.grammar
        holders = masker.index.holding(grammar.first_text).tolist() if grammar.opened[1] is Milestone.COMMIT else []
        starts = {token: Scanner(grammar).opened_by(masker.index.pieces[token]) for token in holders}
        choices = masker.priced((token, masker.cost(threads)) for token, threads in starts.items())
        ample = int(choices.costs.max(initial=0)) if len(choices.tokens) == len(holders) else NEVER
        return choices._replace(commits=np.array(holders, np.intp)), ample


def recent_maskers(vocabulary: Vocabulary) -> Callable[[Toolset, frozenset[int]], TalkMasker]:
    @functools.lru_cache(maxsize=_KEPT_TOOLSETS)
    def masker(toolset: Toolset, eos_ids: frozenset[int]) -> TalkMasker:
        return TalkMasker(Masker(Grammar(toolset, vocabulary, eos_ids)))

    return masker


def _fitting(choices: Choices, room: int) -> Ids:
    return choices.tokens[choices.costs < room]
