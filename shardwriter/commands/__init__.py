"""What can be done with a finished dataset: verify, index, export and preview it."""
