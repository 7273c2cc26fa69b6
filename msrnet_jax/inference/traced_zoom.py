"""The zoom passes of `zoom.py` in JAX. A box is an int32 array [[top, left], [bottom, right]]."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from msrnet_jax.inference import zoom
from msrnet_jax.inference.crop_tables import CropTables
from msrnet_jax.inference.traced_resize import make_full_box, resize_box


def find_crops(logits: Array, image_shape: Sequence[int]) -> tuple[Array, Array]:
    """Return the boxes of `zoom.find_crops`, padded to `MAX_ZOOM_PASSES` with the complete image, and their number."""
    shape = logits.shape
    tables = CropTables.from_shape(shape)
    row_windows, column_windows = (tables.make_window_matrix(axis, side) for axis, side in enumerate(shape))
    windows = jnp.stack([tables.window_starts, tables.window_stops])
    axes = jnp.arange(2)

    def count_detections(detected: Array) -> Array:
        return jnp.einsum("ih,hw,jw->ij", row_windows, detected, column_windows, precision="highest")

    def has_next_crop(state: tuple[Array, ...]) -> Array:
        _, count, _, uncovered = state
        return (count < zoom.MAX_ZOOM_PASSES) & (count_detections(uncovered).max() >= tables.min_detection_count)

    def add_crop(state: tuple[Array, ...]) -> tuple[Array, ...]:
        boxes, count, unassigned, uncovered = state
        counts = count_detections(uncovered)
        window = windows[:, axes, jnp.stack(jnp.unravel_index(counts.argmax(), counts.shape))]
        box = _grow_box(_shrink_box(window, uncovered), unassigned, tables)
        margins = jnp.asarray(tables.margins)[axes, box[1] - box[0]]
        crop_box = jnp.round(box + jnp.stack([-margins, margins])).astype(jnp.int32).clip(0, jnp.array(shape))
        boxes = boxes.at[count].set(_scale_box(crop_box, jnp.array(shape), jnp.array(image_shape)))
        return boxes, count + 1, unassigned & ~_fill_box(box, shape), uncovered & ~_fill_box(crop_box, shape)

    detected = logits > zoom.DETECTION_LOGIT_THRESHOLD
    padding = jnp.stack([make_full_box(image_shape)] * zoom.MAX_ZOOM_PASSES)
    initial_state: tuple[Array, ...] = (padding, jnp.int32(0), detected, detected)
    boxes, count, _, _ = lax.while_loop(has_next_crop, add_crop, initial_state)
    return boxes, count


def apply_zoom_passes(
    full_logits: Array, image_shape: Sequence[int], compute_crop_logits: Callable[[Array], Array]
) -> tuple[Array, Array]:
    """Run one zoom pass per detected object, and blend the results as `zoom.blend_logits` does.

    Args:
        full_logits: The 2-D logits of the full image.
        image_shape: The image's (height, width).
        compute_crop_logits: Returns the 2-D logits of the image's part in a box, in the image's orientation.

    Returns:
        An array of `image_shape`, and the box in it that holds the blended logits. Its size depends on the crops.
    """
    boxes, count = find_crops(full_logits, image_shape)
    crop_logits_shape = jax.eval_shape(compute_crop_logits, boxes[0]).shape
    image_sides = jnp.array(image_shape)
    detail_sides = -(-jnp.array(crop_logits_shape) * image_sides // (boxes[:, 1] - boxes[:, 0]).min(0))
    sides = jnp.where(count > 0, jnp.minimum(image_sides, detail_sides), image_sides)
    blended = resize_box(full_logits, make_full_box(full_logits.shape), make_full_box(sides), image_shape)

    def add_pass(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        region = _scale_box(boxes[index], image_sides, sides)
        rows, columns = (_make_edge_ramp(region[:, axis], sides[axis], image_shape[axis]) for axis in range(2))
        weight = jnp.outer(rows, columns)
        logits = resize_box(compute_crop_logits(boxes[index]), make_full_box(crop_logits_shape), region, image_shape)
        return sums[0] + weight * (logits - blended), sums[1] + weight

    correction, total_weight = lax.fori_loop(0, count, add_pass, (jnp.zeros_like(blended),) * 2)
    return blended + zoom.ZOOM_PASS_WEIGHT * correction / jnp.maximum(total_weight, 1), make_full_box(sides)


def _grow_box(box: Array, detected: Array, tables: CropTables) -> Array:
    """Extend `box` over the true pixels near it, until there are no more."""

    def grow_once(state: tuple[Array, ...]) -> tuple[Array, ...]:
        box, step, _ = state
        reaches = jnp.asarray(tables.reaches)[jnp.arange(2), box[1] - box[0]]
        grown = _shrink_box(box + jnp.stack([-reaches, reaches]), detected)
        return grown, step + 1, (grown != box).any() & (step + 1 < zoom.MAX_GROWTH_STEPS)

    initial_state: tuple[Array, ...] = (box, jnp.int32(0), jnp.bool(True))
    return lax.while_loop(lambda state: state[2], grow_once, initial_state)[0]


def _shrink_box(box: Array, detected: Array) -> Array:
    """Return the bounding box of the true pixels in `box`."""
    inside = detected & _fill_box(box, detected.shape)
    spans = [[x.argmax(), len(x) - x[::-1].argmax()] for x in (inside.any(1), inside.any(0))]
    return jnp.array(spans, jnp.int32).T


def _fill_box(box: Array, shape: Sequence[int]) -> Array:
    """Return a boolean array of `shape` that is true in `box`."""
    rows, columns = jnp.arange(shape[0])[:, None], jnp.arange(shape[1])
    return (rows >= box[0, 0]) & (rows < box[1, 0]) & (columns >= box[0, 1]) & (columns < box[1, 1])


def _scale_box(box: Array, source_sides: Array, target_sides: Array) -> Array:
    """Compute `boxes.scale_box` in integers. Like `round`, it rounds a half to the even neighbor."""
    quotient, remainder = jnp.divmod(box * target_sides, source_sides)
    starts, stops = quotient + (2 * remainder + quotient % 2 > source_sides)
    starts = jnp.minimum(starts, target_sides - 1)
    return jnp.stack([starts, jnp.maximum(stops, starts + 1)])


def _make_edge_ramp(span: Array, side: Array, length: int) -> Array:
    """Return `length` weights that are 0 outside `span`, and rise to 1 from each end that is inside (0, `side`)."""
    start, stop = span
    centers = jnp.arange(length) + 0.5
    distances = jnp.minimum(
        jnp.where(start > 0, centers - start, jnp.inf), jnp.where(stop < side, stop - centers, jnp.inf)
    )
    return (distances / (zoom.EDGE_RAMP_FRACTION * (stop - start))).clip(0, 1)
