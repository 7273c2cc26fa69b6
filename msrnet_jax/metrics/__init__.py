"""The standard metrics of camouflaged object detection, equal to those of PySODMetrics up to rounding.

This package does not import JAX. The metrics' keys, labels and directions are in `msrnet_jax.metric_table`.
"""

from msrnet_jax.metrics.scores import ImageScores, SetScores, Stretch, score_image

__all__ = ["ImageScores", "SetScores", "Stretch", "score_image"]
