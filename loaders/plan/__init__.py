"""Decides which samples each rank gets at each step, from counts alone."""
