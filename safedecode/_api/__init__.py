"""The ways in that return results. What does not depend on the engine is written here, once for all hosts."""
