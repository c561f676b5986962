"""The short values, keys or variables that a reply has used so far."""

from safedecode._forking import Forkable
from safedecode._penalties.traits import stems_of
from safedecode._reading.words import Phrase

_NO_STEMS: frozenset[bytes] = frozenset()


class Fields(Forkable):
    _owned = ("_known", "first_stems", "_later_stems")

    def __init__(self) -> None:
        self._known: set[Phrase] = set()
        self.first_stems: set[bytes] = set()
        self._later_stems: dict[Phrase, frozenset[bytes]] = {}

    def add(self, phrase: Phrase) -> list[bytes]:
        """Remember a field; returns the stems that can begin one now and could not before."""
        if phrase in self._known:
            return []
        self._known.add(phrase)
        for size in range(1, len(phrase)):
            self._later_stems[phrase[:size]] = self.following(phrase[:size]).union(stems_of(phrase[size]))
        new = [stem for stem in stems_of(phrase[0]) if stem not in self.first_stems]
        self.first_stems.update(new)
        return new

    def following(self, begun: Phrase) -> frozenset[bytes]:
        return self._later_stems.get(begun, _NO_STEMS)
