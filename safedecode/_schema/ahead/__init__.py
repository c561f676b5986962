"""Lets a model finish a value that the mask refused, and says what it meant. It runs no model: a host feeds it bytes.

- `places` finds the value that a refused token belongs to.
- `said` finds where that value ends in text that no mask has kept in order.
- `spellings` lists the ways in which a schema might want the same value.
- `look_ahead` holds them together, and gives the verdict.
"""
