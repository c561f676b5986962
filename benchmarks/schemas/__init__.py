"""Schema-guided generation: what can be written, how it ends, what a step costs, and real-model runs."""
