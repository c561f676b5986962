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
    after_answer = chat.probes(with_tools=False).after_answer or ""
    places = {token: after_answer.find(name) for token, name in reply.controls.items() if name not in inside}
    following = sorted((at, token) for token, at in places.items() if at >= 0)
    return frozenset(token for _, token in following[:1])
