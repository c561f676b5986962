"""The loop guard on recorded replies, beside its peers, and on real models."""
