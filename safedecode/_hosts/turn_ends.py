"""The token with which a chat template ends the model's turn. Many a checkpoint's settings leave it out."""

from safedecode._chat import ChatFormat
from safedecode._chat.probes import TOOLS
from safedecode._vocabulary import Vocabulary


def turn_ends(vocabulary: Vocabulary) -> frozenset[int]:
    """Returns the first control token after an answer that is no marker inside a reply, if there is one."""
    return vocabulary.table(_turn_ends)


def _turn_ends(vocabulary: Vocabulary) -> frozenset[int]:
    chat = ChatFormat.of(vocabulary)
    reply = chat.reply
    call = chat.reply_of(chat.with_calls_as_text(chat.probes().calling()), TOOLS) or ""
    inside = "".join([reply.reasoning_opener, reply.reasoning_closer, reply.content_opener, call])
    probes = chat.probes(with_tools=False)
    # Some templates write nothing until the next turn begins.
    after_answer = (probes.after_answer or "").strip() or probes.answer_to_user or ""
    names = {token: name for token, name in reply.controls.items() if name in after_answer and name not in inside}
    in_order = sorted(names, key=lambda token: after_answer.index(names[token]))
    # A token that follows only text may close just that, with a call still to come.
    ending_calls_too = [token for token in in_order if names[token] in (chat.probes().after_call or "")]
    return frozenset((ending_calls_too or in_order)[:1])
