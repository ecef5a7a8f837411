"""Colour that a file names, or gives by its primaries, as an ICC profile. One conversion then serves all files.

PNG's cICP chunk and the nclx box of AVIF and HEIC name primaries and a transfer function by the
code points of ITU-T H.273.
"""

import struct
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shardwriter.errors import Rejected

Primaries = tuple[float, ...]  # x and y of white, red, green and blue
Curve = Callable[[np.ndarray], np.ndarray]  # from a stored value to linear light, both from 0 to 1

ICC_HEADER_BYTES = 128
ICC_TAG = struct.Struct(">4sII")  # its name, offset and size

_D65, _ILLUMINANT_C = (0.3127, 0.329), (0.31, 0.316)
_SRGB = (*_D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_ADOBE_RGB = (*_D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06)
_ADOBE_GAMMA = 563 / 256
_PRIMARIES: dict[int, Primaries] = {
    1: _SRGB,
    4: (*_ILLUMINANT_C, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),  # NTSC of 1953
    5: (*_D65, 0.64, 0.33, 0.29, 0.6, 0.15, 0.06),  # BT.601, 625 lines
    6: (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),  # BT.601, 525 lines
    7: (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),  # SMPTE 240
    8: (*_ILLUMINANT_C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),  # film
    9: (*_D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),  # BT.2020
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # DCI-P3
    12: (*_D65, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),  # Display P3
    22: (*_D65, 0.63, 0.34, 0.295, 0.605, 0.155, 0.077),  # EBU 3213
}
_UNSPECIFIED = (0, 2)
_ORDINARY_PRIMARIES = (*_UNSPECIFIED, 1, 5, 6, 7)
_VIDEO_TRANSFERS = (1, 6, 7, 11, 12, 14, 15)  # BT.709's curve, or within a level or two of it
_SRGB_TRANSFER = 13
_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0}
_HDR_TRANSFERS = {16: "PQ", 18: "HLG"}

_D50 = np.array([0.9642, 1, 0.8249])  # the white to which a profile's colours are adapted
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
_LEVELS = np.arange(256) / 255


class CodePoints(NamedTuple):
    primaries: int
    transfer: int
    full_range: bool = True  # otherwise black is 16 and white 235

    @property
    def specified(self) -> bool:
        return self.primaries not in _UNSPECIFIED or self.transfer not in _UNSPECIFIED or not self.full_range


def refuse_hdr(transfer: int) -> None:
    """How bright to make such an image, and what to do with its highlights, is a photographer's choice."""
    if name := _HDR_TRANSFERS.get(transfer):
        raise Rejected("HDR", f"its transfer function is {name}, which 8-bit sRGB cannot hold: save it as SDR first")


@lru_cache(maxsize=64)
def profile_of_code_points(points: CodePoints, grey: bool) -> bytes:
    refuse_hdr(points.transfer)
    primaries = _SRGB if points.primaries in _UNSPECIFIED else _PRIMARIES.get(points.primaries)
    curve = _curve_of(points)
    if primaries is None or curve is None:
        raise Rejected(
            "unsupported colour",
            f"it has H.273 primaries {points.primaries} and transfer function {points.transfer}: save it as sRGB first",
        )
    levels = _LEVELS if points.full_range else np.clip((_LEVELS * 255 - 16) / 219, 0, 1)
    return _profile(primaries, curve(levels), grey)


@lru_cache(maxsize=64)
def profile_of_primaries(primaries: Primaries, gamma: float | None) -> bytes | None:
    """None for sRGB's own primaries, which many programs write into every PNG, and for impossible ones."""
    if np.allclose(primaries, _SRGB, atol=0.005) or not _can_mix_white(primaries):
        return None
    return _profile(primaries, _LEVELS**gamma if gamma else _srgb_curve(_LEVELS), grey=False)


def adobe_rgb() -> bytes | None:
    return profile_of_primaries(_ADOBE_RGB, _ADOBE_GAMMA)


def _curve_of(points: CodePoints) -> Curve | None:
    if points.transfer in (*_UNSPECIFIED, _SRGB_TRANSFER):
        return _srgb_curve
    if points.transfer in _VIDEO_TRANSFERS:
        # Encoders that were made for video put its usual codes on plain sRGB pictures.
        return _srgb_curve if points.primaries in _ORDINARY_PRIMARIES else _video_curve
    if gamma := _GAMMAS.get(points.transfer):
        return lambda values: values**gamma
    return None


def _srgb_curve(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4))


def _video_curve(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.where(values < 0.081, values / 4.5, ((values + 0.099) / 1.099) ** (1 / 0.45)))


def _chromaticities(primaries: Primaries) -> tuple[np.ndarray, np.ndarray]:
    """x, y and z of white, and of red, green and blue as columns."""
    x, y = np.array(primaries[0::2]), np.array(primaries[1::2])
    xyz = np.stack([x, y, 1 - x - y])
    return xyz[:, 0], xyz[:, 1:]


def _can_mix_white(primaries: Primaries) -> bool:
    white, colours = _chromaticities(primaries)
    if max(primaries) > 1 or white.min() < 0.05 or abs(np.linalg.det(colours)) < 0.01:
        return False
    return bool((np.linalg.solve(colours, white) > 0).all())


def _colourants(primaries: Primaries) -> np.ndarray:
    """XYZ of full red, green and blue as rows, adapted to D50."""
    white, colours = _chromaticities(primaries)
    white = white / white[1]
    to_xyz = colours * np.linalg.solve(colours, white)
    adaptation = np.linalg.inv(_BRADFORD) @ np.diag((_BRADFORD @ _D50) / (_BRADFORD @ white)) @ _BRADFORD
    return np.transpose(adaptation @ to_xyz)


def _profile(primaries: Primaries, light: np.ndarray, grey: bool) -> bytes:
    """An ICC version 2 display profile. `light` is the linear light of each of the 256 levels."""
    curve = b"curv" + struct.pack(">4xI", len(light)) + np.rint(light * 65535).astype(">u2").tobytes()
    tags = {b"wtpt": _xyz_tag(_D50)}
    if grey:
        tags[b"kTRC"] = curve
    else:
        for channel, colourant in zip((b"r", b"g", b"b"), _colourants(primaries)):
            tags[channel + b"XYZ"] = _xyz_tag(colourant)
            tags[channel + b"TRC"] = curve
    # After the header comes the number of tags, then each one's name, offset and size, and then their contents.
    table = struct.pack(">I", len(tags))
    offset = ICC_HEADER_BYTES + len(table) + len(tags) * ICC_TAG.size
    for name, content in tags.items():
        table += ICC_TAG.pack(name, offset, len(content))
        offset += len(content)
    space = b"GRAY" if grey else b"RGB "
    # The header has the size, version, kind of device, the two colour spaces, a signature, and the white.
    header = struct.pack(">I4xB3x4s4s4s12x4s28x", offset, 2, b"mntr", space, b"XYZ ", b"acsp") + _fixed_point(_D50)
    return header.ljust(ICC_HEADER_BYTES, b"\0") + table + b"".join(tags.values())


def _xyz_tag(xyz: np.ndarray) -> bytes:
    return b"XYZ " + bytes(4) + _fixed_point(xyz)


def _fixed_point(values: np.ndarray) -> bytes:
    return bytes(np.rint(values * 65536).astype(">i4"))
