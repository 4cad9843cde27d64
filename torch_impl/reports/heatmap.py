"""Encode a matrix as a PNG heatmap, for the `explain` page."""

import base64
import io

import numpy as np
from PIL import Image

from reference.primitives import Floats

COLOR_LEVELS = 127  # palette entries on each side of zero
NAN_COLOR_INDEX = 2 * COLOR_LEVELS + 1
NAN_COLOR = (226, 226, 222)
COLOR_STOPS = {-1: (179, 71, 0), -0.4: (247, 170, 90), 0: (255, 255, 255), 0.3: (125, 178, 226), 1: (8, 42, 107)}


def _build_palette() -> bytes:
    """Return 256 RGB triples: `COLOR_STOPS` interpolated from −1 to 1, followed by `NAN_COLOR`."""
    values = np.linspace(-1, 1, 2 * COLOR_LEVELS + 1)
    stop_colors = np.array(list(COLOR_STOPS.values()))
    channels = [np.interp(values, list(COLOR_STOPS), channel) for channel in stop_colors.T]
    colors = np.stack(channels, axis=1).round().astype(np.uint8)
    return colors.tobytes() + bytes(NAN_COLOR)


_PALETTE = _build_palette()


def encode_heatmap(values_TS: Floats) -> str:
    """Return a PNG data URI with one pixel per element of `values_TS`: −1 is orange, 0 white, 1 blue and NaN gray.

    With one HTML element per cell, the page for a long sentence would take tens of megabytes.
    """
    levels_TS = np.round(values_TS * COLOR_LEVELS) + COLOR_LEVELS
    color_indices_TS = np.nan_to_num(levels_TS, nan=NAN_COLOR_INDEX).astype(np.uint8)
    image = Image.fromarray(color_indices_TS)
    image.putpalette(_PALETTE)
    buffer = io.BytesIO()
    image.save(buffer, format="PNG")
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
