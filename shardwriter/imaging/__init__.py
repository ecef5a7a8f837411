"""From any image file to upright 8-bit sRGB pixels of the wanted size, and back to a file.

Pixels are numpy arrays of height × width × channels, with one channel for grey and three for colour.
"""
