"""JSON Schema turned into shapes, and shapes into a grammar."""
