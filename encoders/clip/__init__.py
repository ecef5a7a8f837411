"""Features from open_clip's models. `files` reads one, `towers` speeds it up, and `encoder` runs it."""
