"""Latents from diffusers' autoencoders.

`files` reads one, with `single_file` for weights that have no config. `autoencoders` knows how each class is called,
`normalisation` finds its shift and scale, and `encoder` runs it.
"""
