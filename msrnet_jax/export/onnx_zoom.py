"""The zoom passes of `inference/zoom.py` as ONNX nodes. A box is an int64 tensor [[top, left], [bottom, right]]."""

from collections.abc import Callable, Sequence

import numpy as np
from onnx_ir import DataType, Value
from onnxscript import OpBuilder

from msrnet_jax.export.onnx_builder import add_constant, add_loop
from msrnet_jax.images.views import Views
from msrnet_jax.inference import zoom
from msrnet_jax.inference.crop_tables import CropTables

INT64_MIN = np.iinfo(np.int64).min


def resize_to_views(op: OpBuilder, images: Value, views: Views) -> list[Value]:
    """Return `views.resize_image` of uint8 `images`, of shape (batch, height, width, 3)."""
    if views.antialias:  # With these attributes, `Resize` computes Pillow's `BILINEAR`.
        options = {"axes": [1, 2], "mode": "linear", "antialias": 1, "exclude_outside": 1}
        return [op.Resize(images, None, None, list(shape), **options) for shape in views.shapes]
    pixels = op.Cast(images, to=DataType.FLOAT)
    resized = (op.Resize(pixels, None, None, list(shape), axes=[1, 2], mode="linear") for shape in views.shapes)
    return [op.Cast(op.Round(view), to=DataType.UINT8) for view in resized]


def resize_logits(op: OpBuilder, logits: Value, sides: Value | list[int]) -> Value:
    """Resize the 2-D `logits` bilinearly to the (height, width) `sides`."""
    # Shape inference rejects a `sizes` input of unknown rank, such as one that is computed from a loop's output.
    return op.Resize(logits, None, None, op.Reshape(sides, [2]), mode="linear")


def find_crops(op: OpBuilder, logits: Value, shape: Sequence[int], image_shape: Sequence[int]) -> Value:
    """Return the boxes of `zoom.find_crops` for 2-D `logits` of `shape`, as a tensor of shape (crops, 2, 2)."""
    tables = CropTables.from_shape(shape)
    row_windows = add_constant(op, tables.make_window_matrix(0, shape[0]))
    column_windows = add_constant(op, tables.make_window_matrix(1, shape[1]).T)
    window_boxes = [
        [[top, left], [bottom, right]]
        for top, bottom in zip(tables.window_starts[0], tables.window_stops[0], strict=True)
        for left, right in zip(tables.window_starts[1], tables.window_stops[1], strict=True)
    ]

    def count_detections(op: OpBuilder, detected: Value) -> tuple[Value, Value]:
        """Return whether any seed window has enough detections, and the flat array of each window's count."""
        counts = op.Reshape(op.MatMul(op.MatMul(row_windows, detected), column_windows), [-1])
        return op.GreaterOrEqual(op.ReduceMax(counts, keepdims=0), float(tables.min_detection_count)), counts

    def add_crop(op: OpBuilder, index: Value, condition: Value, *state: Value) -> list[Value]:
        counts, boxes, unassigned, uncovered = state
        window = op.Gather(add_constant(op, window_boxes), op.ArgMax(counts, keepdims=0))
        box = _grow_box(op, _shrink_box(op, window, uncovered), unassigned, tables)
        padded_box = op.Add(op.Cast(box, to=DataType.FLOAT), _look_up_padding(op, box, tables.margins))
        crop_box = op.Min(op.Max(op.Cast(op.Round(padded_box), to=DataType.INT64), 0), list(shape))
        image_box = _scale_box(op, crop_box, list(shape), list(image_shape))
        uncovered = _clear_box(op, uncovered, crop_box, shape)
        boxes = op.Concat(boxes, op.Unsqueeze(image_box, [0]), axis=0)
        return [*count_detections(op, uncovered), boxes, _clear_box(op, unassigned, box, shape), uncovered]

    detected = op.Cast(op.Greater(logits, zoom.DETECTION_LOGIT_THRESHOLD), to=DataType.FLOAT)
    has_detections, counts = count_detections(op, detected)
    state = [counts, add_constant(op, np.zeros((0, 2, 2), np.int64)), detected, detected]
    return add_loop(op, "find_crops", add_crop, zoom.MAX_ZOOM_PASSES, state, has_detections)[1]


def apply_zoom_passes(
    op: OpBuilder,
    image: Value,
    full_logits: Value,
    shapes: tuple[Sequence[int], Sequence[int], Sequence[int]],
    compute_crop_logits: Callable[[OpBuilder, Value], Value],
) -> Value:
    """Run one zoom pass per detected object, and return the 2-D logits of `zoom.blend_logits`.

    Args:
        op: The builder of the enclosing graph.
        image: The uint8 image, of shape (1, height, width, 3).
        full_logits: The 2-D logits of `image`.
        shapes: The (height, width) of `image`, of `full_logits`, and of the logits of a zoom pass.
        compute_crop_logits: Maps a uint8 crop of shape (1, height, width, 3) to 2-D logits in the same orientation.
    """
    image_shape, logits_shape, crop_logits_shape = map(list, shapes)
    boxes = find_crops(op, full_logits, logits_shape, image_shape)
    count = op.Squeeze(op.Shape(boxes, end=1))
    crop_sides = op.Sub(op.Gather(boxes, 1, axis=1), op.Gather(boxes, 0, axis=1))
    min_sides = op.ReduceMin(op.Concat(crop_sides, add_constant(op, [image_shape]), axis=0), [0], keepdims=0)
    detail_sides = op.Add(op.Div((np.multiply(crop_logits_shape, image_shape) - 1).tolist(), min_sides), 1)
    sides = op.Where(op.Greater(count, 0), op.Min(detail_sides, image_shape), logits_shape)
    blended = resize_logits(op, full_logits, sides)

    def add_pass(op: OpBuilder, index: Value, condition: Value, correction: Value, total_weight: Value) -> list[Value]:
        box = op.Gather(boxes, index)
        crop_logits = compute_crop_logits(op, op.Slice(image, *_split_box(op, box), [1, 2]))
        starts, stops = _split_box(op, _scale_box(op, box, image_shape, sides))
        weight = _make_edge_ramps(op, starts, stops, sides)
        difference = op.Sub(resize_logits(op, crop_logits, op.Sub(stops, starts)), op.Slice(blended, starts, stops))
        padding = op.Concat(starts, op.Sub(sides, stops), axis=0)
        correction = op.Add(correction, op.Pad(op.Mul(weight, difference), padding))
        return [condition, correction, op.Add(total_weight, op.Pad(weight, padding))]

    zeros = op.Expand(add_constant(op, np.float32(0)), sides)
    correction, total_weight = add_loop(op, "zoom_passes", add_pass, count, [zeros, zeros])
    return op.Add(blended, op.Div(op.Mul(correction, zoom.ZOOM_PASS_WEIGHT), op.Max(total_weight, 1.0)))


def mirror_axis(op: OpBuilder, x: Value, axis: int) -> Value:
    """Reverse `x` along `axis`."""
    return op.Slice(x, [-1], [INT64_MIN], [axis], [-1])


def _split_box(op: OpBuilder, box: Value) -> tuple[Value, Value]:
    """Return [top, left] and [bottom, right]."""
    return op.Gather(box, 0), op.Gather(box, 1)


def _join_box(op: OpBuilder, starts: Value, stops: Value) -> Value:
    return op.Reshape(op.Concat(starts, stops, axis=0), [2, 2])


def _look_up_padding(op: OpBuilder, box: Value, table: np.ndarray) -> Value:
    """Return the offsets that enlarge `box` at both ends of each axis by `table[axis, side length]`."""
    starts, stops = _split_box(op, box)
    padding = op.GatherElements(add_constant(op, table.T), op.Unsqueeze(op.Sub(stops, starts), [0]))
    return op.Concat(op.Neg(padding), padding, axis=0)


def _grow_box(op: OpBuilder, box: Value, detected: Value, tables: CropTables) -> Value:
    """Extend `box` over the nonzero pixels near it, until there are no more."""

    def grow_once(op: OpBuilder, index: Value, condition: Value, box: Value) -> list[Value]:
        grown = _shrink_box(op, op.Max(op.Add(box, _look_up_padding(op, box, tables.reaches)), 0), detected)
        return [op.Greater(op.ReduceMax(op.Abs(op.Sub(grown, box)), keepdims=0), 0), grown]

    return add_loop(op, "grow_box", grow_once, zoom.MAX_GROWTH_STEPS, [box])[0]


def _shrink_box(op: OpBuilder, box: Value, detected: Value) -> Value:
    """Return the bounding box of the nonzero pixels in `box`."""
    starts, stops = _split_box(op, box)
    inside = op.Slice(detected, starts, stops)
    profiles = [op.ReduceMax(inside, [axis], keepdims=0) for axis in (1, 0)]
    first, last = (op.Concat(*(op.ArgMax(x, select_last_index=flag) for x in profiles), axis=0) for flag in (0, 1))
    return op.Add(_join_box(op, first, op.Add(last, 1)), starts)


def _clear_box(op: OpBuilder, detected: Value, box: Value, shape: Sequence[int]) -> Value:
    """Return `detected`, which has `shape`, with zeros in `box`."""
    starts, stops = _split_box(op, box)
    padding = op.Concat(starts, op.Sub(list(shape), stops), axis=0)
    return op.Sub(detected, op.Pad(op.Slice(detected, starts, stops), padding))


def _scale_box(op: OpBuilder, box: Value, source_sides: list[int], target_sides: Value | list[int]) -> Value:
    """Compute `boxes.scale_box` in integers. Like `round`, it rounds a half to the even neighbor."""
    product = op.Mul(box, target_sides)
    quotient, remainder = op.Div(product, source_sides), op.Mod(product, source_sides)
    rounds_up = op.Greater(op.Add(op.Mul(remainder, 2), op.Mod(quotient, 2)), source_sides)
    starts, stops = _split_box(op, op.Add(quotient, op.Cast(rounds_up, to=DataType.INT64)))
    starts = op.Min(starts, op.Sub(target_sides, 1))
    return _join_box(op, starts, op.Max(stops, op.Add(starts, 1)))


def _make_edge_ramps(op: OpBuilder, starts: Value, stops: Value, sides: Value) -> Value:
    """Return the 2-D weights of a box. They rise to 1 from each edge that is not at the border of `sides`."""
    ramps = []
    for axis in range(2):
        start, stop, side = (op.Gather(x, axis) for x in (starts, stops, sides))
        length = op.Cast(op.Sub(stop, start), to=DataType.FLOAT)
        centers = op.Range(0.5, length, 1.0)
        ramp = op.Min(op.Div(centers, op.Mul(length, zoom.EDGE_RAMP_FRACTION)), 1.0)
        rising = op.Where(op.Greater(start, 0), ramp, 1.0)
        falling = op.Where(op.Less(stop, side), mirror_axis(op, ramp, 0), 1.0)
        ramps.append(op.Unsqueeze(op.Min(rising, falling), [1 - axis]))
    return op.Mul(*ramps)
