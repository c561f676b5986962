"""Where the guard pushes: only where leaving the loop keeps the text well-formed."""

import re
from typing import NamedTuple

from safedecode._loops.episode import Episode, Shape
from safedecode._loops.json_moves import run
from safedecode._reading import Reader, Zone
from safedecode._reading.document import Document

URGENT_BYTES = 16  # past its patience by this much, prose is pushed in mid-sentence too
_STUCK_BYTES = 96  # and by this much, the model has shown that it has no way out of its own
_FRESH_BYTES = 48  # of new text, after which a sentence may open as the loop's did
_OPENINGS = 6
_OPENINGS_REACH = 600
_TRACK_BYTES = 20
_SENTENCE_END = r"""(?:[.!?]|。|！|？)(?:["')]|”|’)*"""
_LINE_MARKERS = r"(?:\A|\n)[ \t]*(?:[-*+>]|[0-9]+[.)])?[ \t]*"
_ends_sentence = re.compile(rf"{_SENTENCE_END}\s*\Z".encode()).search
_starts_line = re.compile(rf"{_LINE_MARKERS}\Z".encode()).search
_find_openings = re.compile(rf"(?:{_SENTENCE_END} |{_LINE_MARKERS})(?=([^\s0-9].{{2,15}}))".encode()).findall
_has_sentences = re.compile(rf"\n|[A-Za-z\x80-\xff]{_SENTENCE_END}".encode()).search
_ends_in_number = re.compile(rb"[0-9][.,:]\Z").search
_BORDER = re.compile(rb"[^0-9A-Za-z\x80-\xff]")


class Push(NamedTuple):
    """One step's push against a loop."""

    upcoming: bytes  # what the loop would write next; empty if the text has wandered off its track
    numberless: bool  # a "0" in `upcoming` stands for any number
    strength: float
    closes: bool  # lead to the end of the structure or the reply, and not to other words
    shape: Shape = Shape()
    openings: tuple[bytes, ...] = ()  # other ways in which recent sentences began, or went on from here


def open_json(reader: Reader) -> Document | None:
    document = reader.document
    return document if document and document.state.stack and (document.settled or document.expected) else None


def shape_of(document: Document | None, unit: bytes) -> Shape:
    if document is None:
        return Shape()
    state, comma_depths, shallowest = run(document.state, unit)
    growth = len(state.stack) - len(document.state.stack) if state else -1
    return Shape(item_depth=shallowest if growth == 0 and shallowest in comma_depths else 0, nests=growth > 0)


def plan(
    episode: Episode, upcoming: bytes, numberless: bool, recent: bytes, reader: Reader, *, closes: bool
) -> Push | None:
    push = Push(upcoming, numberless, episode.strength, closes or episode.overrun >= 2 * _STUCK_BYTES)
    if document := open_json(reader):
        return _in_json(push._replace(closes=push.closes or episode.relapses > 0), episode, document, recent, reader)
    before = recent[-64:]
    if upcoming.isspace():
        return push
    if reader.partial or upcoming[:1] == b"\n":
        return None
    if _starts_line(before) or (reader.zone is Zone.TEXT and not reader.words.in_table and _ends_sentence(before)):
        is_near = episode.since_loop <= _FRESH_BYTES and reader.zone is Zone.TEXT
        openings = tuple(_find_openings(recent[-_OPENINGS_REACH:])[-_OPENINGS:]) if is_near else ()
        closes = closes or episode.overrun >= _STUCK_BYTES
        return push._replace(closes=closes, openings=openings) if upcoming or openings else None
    # Code and tables are left at the start of a line, unless the loop itself never gets to one.
    is_in_rows = reader.mode != "prose" or reader.words.in_table or b"|" in upcoming
    is_in_rows &= b"\n" in upcoming or bool(episode.since_loop)
    if not upcoming or is_in_rows or not _may_break_sentence(upcoming, episode, reader):
        return None
    if _ends_in_number(before) and upcoming[:1].isdigit() and len(upcoming) > _TRACK_BYTES:
        return None  # "1," would become "1,,000"
    return push if episode.since_loop else push._replace(openings=_other_tracks(recent))


def _other_tracks(recent: bytes) -> tuple[bytes, ...]:
    """How the last few words went on at their earlier tellings, which are the runners-up."""
    tellings = recent.split(recent[-_TRACK_BYTES:])[1:]
    return tuple(dict.fromkeys(rest[:_TRACK_BYTES] for rest in tellings if rest.strip()))[-_OPENINGS:]


def _in_json(push: Push, episode: Episode, document: Document, recent: bytes, reader: Reader) -> Push | None:
    state, upcoming = document.state, push.upcoming
    if episode.shape != Shape():
        return push._replace(shape=episode.shape)
    if not upcoming and episode.relapses:
        return push  # a document that has looped twice is led to its end
    if not upcoming or reader.partial or (state.in_string and state.pending):
        return None
    if run(state, upcoming[:1]).state is None or (not episode.since_loop and run(state, upcoming).state is None):
        return None  # whole documents repeat, and are left between two of them
    is_exit = not state.in_string or _ends_sentence(recent[-64:]) or _may_break_sentence(upcoming, episode, reader)
    return push._replace(closes=push.closes or episode.overrun >= URGENT_BYTES // 2) if is_exit else None


def _may_break_sentence(upcoming: bytes, episode: Episode, reader: Reader) -> bool:
    # Pushing in mid-word would only misspell it.
    if reader.words.joined and upcoming[0] < 0x80 and not _BORDER.match(upcoming) and _BORDER.search(upcoming):
        return False
    return episode.overrun >= URGENT_BYTES or bool(episode.since_loop) or not _has_sentences(upcoming * 2)
