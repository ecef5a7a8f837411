"""Latents from diffusers' autoencoders. `files` reads one, `normalisation` scales it, and `encoder` runs it."""
