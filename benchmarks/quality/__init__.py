"""Harm to structured tasks against looping, for safedecode and its peers."""
