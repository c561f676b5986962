"""`safedecode serve`: OpenAI's protocol over a `Batch`.

`requests` reads a body into keywords, `responses` writes answers in the protocol's shapes, `worker` runs a request in a
thread, and `app` is the HTTP around them.
"""
