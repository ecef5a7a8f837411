"""Each function sets up one comparison and runs it."""
