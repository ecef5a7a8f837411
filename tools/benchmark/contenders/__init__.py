"""What is timed. Each function runs in a process of its own, and imports only what it needs."""
