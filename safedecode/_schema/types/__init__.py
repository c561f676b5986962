"""What a caller gives as a schema, turned into JSON Schema."""
