"""The names that `protect` takes."""

# In the order in which an explanation prefers them, where a token has several.
ROLES = ("special", "number", "syntax", "schema", "key", "code", "word_piece", "stopword", "name", "copy", "label")
