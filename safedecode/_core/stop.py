"""`stop=`: texts that end a reply. They apply to its answer, and not to its reasoning."""

from typing import NamedTuple, Self

from safedecode._reading import Reader


class StopTexts(NamedTuple):
    """What has been seen of them. It never changes, so forks share it."""

    texts: tuple[bytes, ...]
    pending: tuple[bytes, ...] = ()  # the last tokens, from the one in which a text may have begun
    found: int | None = None  # where in that token one did
    awaits_answer: bool = False  # after reasoning, whitespace is still the template's

    def after(self, piece: bytes, reader: Reader, closer: bytes) -> Self:
        """The reader has read the piece. Before it, `closer` would have ended the reasoning, if there was any."""
        if self.found is not None:
            return self
        is_answer = not closer and reader.is_answering and not (self.awaits_answer and piece.isspace())
        # A text that names the end of the reasoning can only be meant for there.
        texts = self.texts if is_answer else [text for text in self.texts if closer.strip() and closer.strip() in text]
        pending = (*self.pending, piece)
        tail = b"".join(pending)
        found = [at for text in texts if (at := tail.find(text)) >= 0]
        begun = (at for at in range(len(tail)) if any(text.startswith(tail[at:]) for text in texts))
        start = min(found) if found else next(begun, len(tail))
        while pending and len(pending[0]) <= start:
            start, pending = start - len(pending[0]), pending[1:]
        return self._replace(pending=pending, found=start if found else None, awaits_answer=not is_answer)
