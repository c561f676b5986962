"""How soon a reply is whole, beside the fastest peers."""
