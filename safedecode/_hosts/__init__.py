"""Thin layers that apply the core to the scores of a framework."""
