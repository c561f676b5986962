"""Chat formats, and a prompt taken apart."""

from safedecode._chat.chat_format import ChatFormat
from safedecode._chat.prompt import MAX_PROMPT_LENGTH, Prompt, Turn, unpadded

__all__ = ["MAX_PROMPT_LENGTH", "ChatFormat", "Prompt", "Turn", "unpadded"]
