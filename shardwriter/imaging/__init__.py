"""From any image file to upright 8-bit sRGB pixels of the wanted size, and back to a file.

Pixels are numpy arrays of height × width × channels, with one channel for grey and three for colour.

`picture.py` is the way in. It reads plain JPEGs and PNGs through `jpeg.py` and `png.py`, and all else through
`pillow.py`. `geometry.py` and `buckets.py` say where the image ends up, `profiles.py` and `colour.py` make it sRGB, and
`resize.py` scales it. `codec.py` turns the result into a stored member, and back.
"""
