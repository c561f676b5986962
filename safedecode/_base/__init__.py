"""What every layer uses: errors, cheap copies, text files, and the `Adjustment` that a host applies."""
