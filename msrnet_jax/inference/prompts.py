"""Box prompts: segmentation of only the regions that the user selects."""

import math
from collections.abc import Sequence

import numpy as np

from msrnet_jax.errors import InputError
from msrnet_jax.images.boxes import add_margins, get_relative_box
from msrnet_jax.inference.tiles import Region
from msrnet_jax.inference.zoom import CROP_MARGIN_FRACTION

type Boxes = Sequence[Sequence[float]]

MAX_BOX_COUNT = 1000


class BoxPrompts:
    """The `Stitcher` that predicts each box from a crop with some context, and gives 0 outside all boxes.

    Args:
        boxes: (left, top, right, bottom) in pixels. Right and bottom are exclusive. Each box is clipped to the image.
    """

    combine: np.ufunc = np.maximum

    def __init__(self, boxes: Boxes) -> None:
        try:
            coordinates: np.ndarray = np.array(boxes, float)
        except (TypeError, ValueError):
            coordinates = np.empty(0)
        if coordinates.shape[1:] != (4,) or not len(coordinates) or not np.isfinite(coordinates).all():
            raise InputError(
                "boxes (--box) must be a list of one or more (left, top, right, bottom), such as [(10, 20, 300, 200)]; "
                f"got {boxes!r:.200}."
            )
        if len(coordinates) > MAX_BOX_COUNT:
            raise InputError(f"boxes (--box) has {len(coordinates)} entries, and the limit is {MAX_BOX_COUNT}.")
        self.boxes = coordinates.tolist()
        for left, top, right, bottom in self.boxes:
            if right - left <= 1 or bottom - top <= 1:
                raise InputError(
                    f"The box {_format_box([left, top, right, bottom])} must be more than one pixel wide and high. "
                    "Give left, top, right and bottom in pixels, not a width and height or fractions of the image."
                )

    def find_regions(self, image_shape: Sequence[int], image_name: str = "the image") -> list[Region]:
        """Return one region per box, or raise an `InputError` that names `image_name` if a box is outside it."""
        height, width = image_shape[:2]
        regions = []
        for left, top, right, bottom in self.boxes:
            if right <= 0 or bottom <= 0 or left >= width or top >= height:
                raise InputError(
                    f"The box {_format_box([left, top, right, bottom])} is outside {image_name}, which is {width} "
                    f"pixels wide and {height} high."
                )
            rows = slice(max(math.floor(top), 0), min(math.ceil(bottom), height))
            columns = slice(max(math.floor(left), 0), min(math.ceil(right), width))
            regions.append(Region(add_margins((rows, columns), image_shape, CROP_MARGIN_FRACTION), (rows, columns)))
        return regions

    def make_patch(self, probabilities: np.ndarray, region: Region, image_shape: Sequence[int]) -> np.ndarray:
        return probabilities[get_relative_box(region.target, region.crop)]

    def finish(self, canvas: np.ndarray, regions: Sequence[Region]) -> np.ndarray:
        return canvas


def _format_box(coordinates: Sequence[float]) -> str:
    return ",".join(f"{value:g}" for value in coordinates)
