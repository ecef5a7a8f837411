"""Hidden states from transformers' text encoders. `files` reads them, and `encoder` runs them."""
