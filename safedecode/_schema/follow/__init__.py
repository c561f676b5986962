"""Following a document as it is written: masks, and closing within the budget."""
