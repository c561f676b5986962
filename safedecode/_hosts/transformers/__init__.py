"""The transformers host: `wrap`, `generate` and the logits processor."""
