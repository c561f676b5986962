"""`safedecode serve`: four kinds of request in, and one stream of events out.

- `app` has the routes. A `connection` carries one request to a `worker`'s thread, and its events back.
- A `translator` reads a body as an `Order`, and spells the events in its protocol: `completions` (chat and raw text),
  `responses` or `messages`.
- They share `fields`, `reasoning` and `json_objects` for reading, and `refusals`, `reports` and `logprobs` for writing.
- `served` is the model with its defaults, `turns` its queue, and `store` the responses that it keeps.
"""
