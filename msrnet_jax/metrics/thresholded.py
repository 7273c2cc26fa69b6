"""Metrics of a binarized prediction, vectorized over thresholds."""

import numpy as np

from msrnet_jax.metrics.histogram import EPS

BETA_SQUARED = 0.3


class ConfusionMatrix:
    """True and false positive counts at several thresholds. Each method returns one value per threshold."""

    def __init__(self, histogram: np.ndarray, level_values: np.ndarray, thresholds: np.ndarray) -> None:
        """Count a pixel as positive if the value of its gray level is at least the threshold.

        Args:
            histogram: The joint histogram, of shape (2, 256).
            level_values: The non-decreasing value of each gray level, of shape (256,).
            thresholds: An array of shape (num_thresholds,), in the units of `level_values`.
        """
        at_or_above = np.zeros((2, 257))
        at_or_above[:, :-1] = histogram[:, ::-1].cumsum(1)[:, ::-1]
        self.false_positives, self.true_positives = at_or_above[:, np.searchsorted(level_values, thresholds)]
        self.background_area, self.foreground_area = histogram.sum(1)

    def compute_precision(self) -> np.ndarray:
        """Return the precision, which is 0 if no pixel is positive."""
        return self.true_positives / np.maximum(self.true_positives + self.false_positives, 1)

    def compute_recall(self) -> np.ndarray:
        """Return the recall, which is 0 if the mask is empty."""
        return self.true_positives / max(self.foreground_area, 1)

    def compute_f_measure(self) -> np.ndarray:
        """Return the F-measure, with precision weighted by `BETA_SQUARED`."""
        denominator = BETA_SQUARED * self.foreground_area + self.true_positives + self.false_positives
        return (1 + BETA_SQUARED) * self.true_positives / np.maximum(denominator, EPS)

    def compute_iou(self) -> np.ndarray:
        """Return the intersection over union, which is 1 if both the prediction and the mask are empty."""
        union = self.foreground_area + self.false_positives
        return np.where(union > 0, self.true_positives / np.maximum(union, 1), 1)

    def compute_e_measure(self) -> np.ndarray:
        """Return the enhanced-alignment measure E (Fan et al., IJCAI 2018).

        As in the authors' code, the sum is divided by the pixel count minus 1.
        """
        pixel_count = self.foreground_area + self.background_area
        positives = self.true_positives + self.false_positives
        if not self.foreground_area:
            total = pixel_count - positives
        elif not self.background_area:
            total = positives
        else:
            # Alignment is constant within each of the four cells of the confusion matrix.
            false_negatives = self.foreground_area - self.true_positives
            true_negatives = self.background_area - self.false_positives
            cell_counts = np.array([self.true_positives, self.false_positives, false_negatives, true_negatives])
            predicted_labels, mask_labels = np.array([[1, 1, 0, 0], [1, 0, 1, 0]])[..., None]
            centered_prediction = predicted_labels - positives / pixel_count
            centered_mask = mask_labels - self.foreground_area / pixel_count
            alignment = 2 * centered_prediction * centered_mask / (centered_prediction**2 + centered_mask**2 + EPS)
            total = (cell_counts * (alignment + 1) ** 2 / 4).sum(0)
        return total / max(pixel_count - 1, 1)
