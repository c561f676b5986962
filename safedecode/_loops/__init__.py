"""The loop guard: finds cycles in a reply, tells loops from honest repetition, and leads the model out."""

from safedecode._loops.guard import Guard

__all__ = ["Guard"]
