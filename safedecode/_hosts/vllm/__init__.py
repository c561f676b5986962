"""The vLLM host. Nothing here imports vLLM: `safedecode.vllm` hands over the engine's objects.

vLLM runs a request through two processes. In the front end, `admission` refuses what is wrong or too costly
(`options`, `schemas`, `patterns`, `limits`). In the engine, `server` makes a `Sequence` of each request,
`histories` reads the new tokens from the device, and `host` adjusts the scores.
"""
