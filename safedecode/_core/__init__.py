"""One reply, whatever the engine: what is asked of it, its state token by token, and its replay."""
