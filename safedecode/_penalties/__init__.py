"""Roles, counts, copies of the prompt and phrase penalties: which tokens pay, and how much."""
