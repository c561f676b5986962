"""The decoding loop, which is the same for every engine.

- An `engine` evaluates chunks of tokens in numbered slots, and gives their logits.
- The `cache` knows what each slot holds, so that no token is evaluated twice.
- A `decoding` takes one reply from token to token, under its `settings`. `starting` makes one of a job.
- `revising` lets the model finish a value that the mask has refused, and writes it as the schema wants it.
- `drafts` guesses a reply's next tokens, and `costs` decides how many of them are worth verifying.
- The `scheduler` runs the replies of all callers as one batch.
"""
