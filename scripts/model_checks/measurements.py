"""Measurements of a trained model. Each function returns its figures by description."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product, tee

import cv2
import numpy as np
from scipy import ndimage

from model_checks.scenes import MOSAIC_CELL_SHAPE, generate_background_crops, generate_large_frames, generate_mosaics
from msrnet_jax.datasets.examples import Example
from msrnet_jax.images.boxes import get_bounding_box
from msrnet_jax.images.objects import DetectedObject, find_objects
from msrnet_jax.images.views import resize
from msrnet_jax.inference.base_predictor import BasePredictor
from msrnet_jax.metrics import SetScores, score_image
from msrnet_jax.parallel import parallel_map

type Figures = dict[str, float | None]

MIN_MATCH_IOU = 0.5
FALSE_POSITIVE_FRACTION = 0.01
"""A background crop is a false positive if more than this fraction of its pixels is predicted as foreground."""
LARGE_COMPONENT_FRACTION = 0.1
"""A mask's component is large if it has at least this fraction of the largest one's area."""
FRAME_COUNT = 12
TILE_SIZE = 1000


@dataclass
class Subject:
    """A model and a dataset. The predictions for the unchanged images are computed once."""

    model: BasePredictor
    examples: Sequence[Example]

    @functools.cached_property
    def results(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The uint8 prediction and the bool mask of each example."""
        self.model.pass_counts.clear()
        results = []
        for prediction, example in self.model.run(self.examples, lambda example: example.read_image()):
            mask = example.read_mask()
            results.append((prediction.to_uint8(mask.shape), mask))
        return results


def compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    """Return the intersection over union of two bool arrays."""
    return int(np.count_nonzero(first & second)) / max(int(np.count_nonzero(first | second)), 1)


def measure_accuracy(subject: Subject) -> Figures:
    """Score the predictions as `msrnet evaluate` does, and count the work of all their passes."""
    summary = SetScores.of(parallel_map(lambda result: score_image(*result), subject.results)).summary()
    counts = subject.model.pass_counts
    return {
        "S-measure": summary["s_measure"],
        "weighted F": summary["weighted_f"],
        "MAE": summary["mae"],
        "zoom passes per image": counts["zoom"] / counts["first"] if subject.model.runs_zoom_passes else None,
        "GFLOP per image": subject.model.compute_cost()[1],
    }


def measure_counts(subject: Subject) -> Figures:
    """Count the objects where the mask is one component, and compute the average precision of the objects' scores."""
    counts, matches, true_count = [], [], 0
    for prediction, mask in subject.results:
        objects = find_objects(prediction / np.float32(255))
        if cv2.connectedComponents(mask.view(np.uint8))[0] == 2:
            counts.append(len(objects))
        true_masks = [_paste_object(x, mask.shape) for x in find_objects(mask.astype(np.float32))]
        true_count += len(true_masks)
        # Objects are disjoint, so at most one has an IoU above 0.5 with each true object.
        for detected in objects:
            ious = [compute_iou(_paste_object(detected, mask.shape), true_mask) for true_mask in true_masks]
            matches.append((detected.score, max(ious, default=0) > MIN_MATCH_IOU))
    is_match = np.array([match for _, match in sorted(matches, key=lambda x: -x[0])], bool)
    precision_sum = (is_match.cumsum() / np.arange(1, len(is_match) + 1))[is_match].sum()
    return {
        "masks with one component": len(counts),
        "  fraction with a count of 1": counts.count(1) / len(counts) if counts else None,
        "average precision of the scores, over all true objects": precision_sum / max(true_count, 1),
        "  over the found objects only": precision_sum / max(is_match.sum(), 1),
        "  fraction of the detections that match": is_match.sum() / max(len(is_match), 1),
    }


def measure_multiple_objects(subject: Subject) -> Figures:
    """Count the found objects in the real images whose masks have several large components."""
    is_found: list[bool] = []
    for prediction, mask in subject.results:
        _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
        areas = statistics[1:, cv2.CC_STAT_AREA]
        large_labels = 1 + np.flatnonzero(areas >= LARGE_COMPONENT_FRACTION * areas.max(initial=0))
        if len(large_labels) > 1:
            # Each predicted pixel belongs to the nearest component, so that touching predictions are separated.
            nearest = labels[tuple(ndimage.distance_transform_edt(~mask, return_distances=False, return_indices=True))]
            ious = (compute_iou((prediction > 127) & (nearest == label), labels == label) for label in large_labels)
            is_found += [iou >= MIN_MATCH_IOU for iou in ious]
    return {"large components in masks with several": len(is_found), "  found": sum(is_found)}


def measure_mosaics(subject: Subject) -> Figures:
    """Count the found objects in 2 x 2 mosaics. Each cell's mask is one object."""
    cells = list(product(*([slice(side), slice(side, None)] for side in MOSAIC_CELL_SHAPE)))
    ious = [
        compute_iou(prediction[cell], mask[cell])
        for prediction, mask in _predict_scenes(subject.model, generate_mosaics(subject.examples))
        for cell in cells
    ]
    found_count = sum(iou >= MIN_MATCH_IOU for iou in ious)
    return {"objects in mosaics": len(ious), "  found in mosaics": found_count, "  mean IoU": float(np.mean(ious))}


def measure_false_positives(subject: Subject) -> Figures:
    """Compute the fraction of background crops in which the model predicts an object."""
    predictions = subject.model.predict_many(generate_background_crops(subject.examples))
    is_positive = [(prediction > 0.5).mean() > FALSE_POSITIVE_FRACTION for prediction in predictions]
    return {"background crops": len(is_positive), "  fraction with a false positive": float(np.mean(is_positive))}


def measure_box_prompts(subject: Subject) -> Figures:
    """Compare the mean IoU with each mask's bounding box as the prompt to that without a prompt."""
    ious = []
    for example, (prediction, mask) in zip(subject.examples, subject.results, strict=True):
        rows, columns = get_bounding_box(mask)
        box = (columns.start, rows.start, columns.stop, rows.stop)
        prompted = subject.model.predict(resize(example.read_image(), mask.shape), boxes=[box])
        ious.append((compute_iou(prediction > 127, mask), compute_iou(prompted > 0.5, mask)))
    return dict(zip(("mean IoU without a prompt", "mean IoU with a box"), np.mean(ious, 0).tolist(), strict=True))


def measure_tiling(subject: Subject) -> Figures:
    """Compare the mean IoU on large frames without and with tiling."""
    examples = subject.examples[:: max(len(subject.examples) // FRAME_COUNT, 1)][:FRAME_COUNT]
    figures: Figures = {}
    for tile, description in ((None, "without tiling"), (TILE_SIZE, f"with tiles of {TILE_SIZE}")):
        results = _predict_scenes(subject.model, generate_large_frames(examples), tile)
        figures[f"mean IoU on large frames {description}"] = float(np.mean([compute_iou(*x) for x in results]))
    return figures


MEASUREMENTS: dict[str, Callable[[Subject], Figures]] = {
    "accuracy": measure_accuracy,
    "counts": measure_counts,
    "multiple": measure_multiple_objects,
    "mosaics": measure_mosaics,
    "background": measure_false_positives,
    "boxes": measure_box_prompts,
    "tiles": measure_tiling,
}


def _predict_scenes(
    model: BasePredictor, scenes: Iterator[tuple[np.ndarray, np.ndarray]], tile: int | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the bool prediction and the mask of each (image, mask)."""
    image_scenes, mask_scenes = tee(scenes)
    predictions = model.predict_many((image for image, _ in image_scenes), tile=tile)
    return ((prediction > 0.5, mask) for prediction, (_, mask) in zip(predictions, mask_scenes, strict=True))


def _paste_object(detected: DetectedObject, image_shape: Sequence[int]) -> np.ndarray:
    mask = np.zeros(image_shape, bool)
    mask[detected.box] = detected.mask
    return mask
