"""OpenAI's Responses: `items` and `tools` are read into those of chat, and the `translator` writes the `output`."""
