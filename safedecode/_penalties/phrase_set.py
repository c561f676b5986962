"""An immutable set of phrases, which says what may go on from the beginning of one."""

from safedecode._penalties.traits import stems_of

Stems = frozenset[bytes]

NO_STEMS: Stems = frozenset()
_KEPT_BYTES = 16_384  # a few thousand words; the oldest go, so that a search has a bound
_MATCHES = 16  # the latest, for the same reason


class PhraseSet(bytes):
    """A line a phrase, with spaces around each word. As plain bytes it forks for nothing, and C searches it."""

    def plus(self, phrase: str) -> "PhraseSet":
        """Itself, if it has the phrase."""
        line = f" {phrase} \n".encode(errors="replace")
        return self if self.find(b"\n" + line) >= 0 else PhraseSet((self[-_KEPT_BYTES:] or b"\n") + line)

    def has_opener(self, stem: bytes) -> bool:
        return self.find(b"\n " + stem) >= 0

    def following(self, words: str, *, anywhere: bool = False) -> Stems:
        """The stems of the words that follow these, at the beginning of a phrase or anywhere in one."""
        wanted, stems, end = f"\n {words} ".encode(errors="replace")[anywhere:], NO_STEMS, len(self)
        for _ in range(_MATCHES):
            if (end := self.rfind(wanted, 0, end)) < 0:
                break
            start = end + len(wanted)
            stems |= stems_of(self[start : self.find(b" ", start)].decode() or "\n")  # the end is an answer too
        return stems
