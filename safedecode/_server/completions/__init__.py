"""OpenAI's two older routes, `chat` and raw `text`. Both answer with a list of `choices`."""
