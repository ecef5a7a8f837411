"""What a diffusers pipeline feeds its denoiser for a caption.

`families` says what each kind of pipeline has and returns, and `files` reads those parts. `prompts` calls the
pipeline's own `encode_prompt`, and `encoder` turns its outputs into fields.
"""
