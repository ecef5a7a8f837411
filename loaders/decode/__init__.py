"""Turns the bytes of samples into a batch of tensors."""
