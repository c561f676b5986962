"""Anthropic's Messages: its `blocks` and `tools` are read into those of chat, and the `translator` writes the reply."""
