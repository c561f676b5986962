"""The vLLM host. Only `processor` and `worker` import vLLM, and they hand the engine's objects to the rest.

vLLM runs a request through two processes. In the front end, `admission` refuses what is wrong or too costly. In the
engine, `server` makes a `Sequence` of each request, `histories` reads the new tokens, and `host` adjusts the scores.
"""
