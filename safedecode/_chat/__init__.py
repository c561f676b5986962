"""Chat formats, learnt from a tokenizer's own template.

- `probes` renders known conversations with the `template`.
- From those, `turns` learns whose turn a text is, `call_syntax` how a call is written, and `chat_format` the rest.
- `messages` fits each of a caller's messages to the template, and `history` their order.
- `plain_text` keeps their text from becoming control tokens, and `prompt` takes a rendered prompt apart.
"""

from .chat_format import ChatFormat
from .messages import is_message, normalize_messages
from .prompt import MAX_PROMPT_LENGTH, Exchange, Prompt, unpadded

__all__ = ["MAX_PROMPT_LENGTH", "ChatFormat", "Exchange", "Prompt", "is_message", "normalize_messages", "unpadded"]
