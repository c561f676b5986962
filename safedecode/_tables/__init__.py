"""Tables, for `safedecode batch`: `reading` takes CSV and TSV, a `template` makes prompts, and `writing` gives CSV."""
