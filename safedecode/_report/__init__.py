"""Explanations of what a policy did to a reply, for the terminal and as HTML."""
