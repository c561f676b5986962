"""Chat formats, and a prompt taken apart."""

from safedecode._chat.chat_format import ChatFormat
from safedecode._chat.prompt import Prompt, Turn, unpadded

__all__ = ["ChatFormat", "Prompt", "Turn", "unpadded"]
