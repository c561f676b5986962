"""Chat formats, and a prompt taken apart."""

from safedecode._chat.prompt import Prompt, unpadded

__all__ = ["Prompt", "unpadded"]
