"""The training stages of the packaged models: `--config configs/camo.py:STAGE`. docs/models.md has the commands.

A model trains at the size of its zoom pass. `msrnet convert` then sets the size of its first pass.
"""

from functools import partial

import cv2
import numpy as np
from ml_collections import ConfigDict

from msrnet_jax.config import choose_variant, get_preset
from msrnet_jax.images.boxes import add_margins, get_bounding_box
from msrnet_jax.models.scout.processing import augment

CONTINUED = {"lr": 2e-4, "backbone_lr": 1e-4, "warmup_steps": 30}
STAGES = {
    "base1": ("base", 448, 0, 0.0, {"steps": 2000}),
    "base2": ("base", 448, 2, 0.15, {"steps": 500, **CONTINUED}),
    "small1": ("base", 336, 1, 0.0, {"steps": 800, **CONTINUED, "lr": 3e-4}),
    "small2": ("base", 336, 2, 0.15, {"steps": 500, **CONTINUED}),
    "small3": ("base", 336, 3, 0.3, {"steps": 600, **CONTINUED}),
    "large": ("large", 448, 0, 0.0, {"steps": 1000, "lora_rank": 8, "frozen_layers": 7}),
}
"""DINOv2's size, the image size, the seed, the probability of `repeat_texture`, and the training settings."""
MAX_TEXTURE_SIDE = 1200

type ImageAndMask = tuple[np.ndarray, np.ndarray]


def repeat_texture(image: np.ndarray, mask: np.ndarray, random: np.random.Generator) -> ImageAndMask:
    """Fill a canvas with reflections of a background crop, and in half of the cases paste the example on it.

    Without these samples, a model takes any symmetric pattern for an animal.
    """
    texture, texture_mask = augment(image, mask, random, empty_share=1.0)
    if texture_mask.any():
        return texture, texture_mask
    side = int(min(max(texture_mask.shape) * random.uniform(1.5, 7), MAX_TEXTURE_SIDE))
    top, left = random.integers(0, side // 2, 2)
    canvas = cv2.copyMakeBorder(texture, top, side, left, side, cv2.BORDER_REFLECT_101)[:side, :side].copy()
    canvas_mask = np.zeros((side, side), np.uint8)
    if random.random() < 0.5:
        scale = side * random.uniform(0.25, 0.7) / max(mask.shape)
        height, width = (max(round(scale * length), 1) for length in mask.shape)
        top, left = random.integers(0, (side - height, side - width))
        box = np.s_[top : top + height, left : left + width]
        for target, source in ((canvas, image), (canvas_mask, mask)):
            target[box] = cv2.resize(source, (width, height), interpolation=cv2.INTER_AREA)
    return canvas, canvas_mask


def augment_strongly(
    image: np.ndarray, mask: np.ndarray, random: np.random.Generator, texture_probability: float = 0.0
) -> ImageAndMask:
    """Scout's augmentation with more close-ups, and with rotation, color and resolution changes for a long run."""
    if texture_probability and random.random() < texture_probability:
        return repeat_texture(image, mask, random)
    if random.random() < 0.2:
        box = add_margins(get_bounding_box(mask > 0), mask.shape, random.uniform(0.15, 0.6, 4))
        image, mask = image[box], mask[box]
    image, mask = augment(image, mask, random, empty_share=0.25)
    height, width = mask.shape
    if random.random() < 0.15:
        image, mask = cv2.transpose(image), cv2.transpose(mask)
    elif random.random() < 0.3:
        matrix = cv2.getRotationMatrix2D((width / 2, height / 2), random.uniform(-25, 25), 1.1)
        image, mask = (cv2.warpAffine(x, matrix, (width, height), borderMode=cv2.BORDER_REFLECT) for x in (image, mask))
    if random.random() < 0.5:
        saturation = random.uniform(0.3, 1.5)
        color_matrix = saturation * np.eye(3) + (1 - saturation) / 3
        image = cv2.transform(image, color_matrix * random.uniform(0.88, 1.12, (3, 1)))
    if random.random() < 0.15:  # The crop of a small object has few pixels.
        scale = min(random.uniform(80, 240) / min(height, width), 1)
        small = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        image = cv2.resize(small, image.shape[1::-1])
    return image, mask


def get_config(stage: str = "base1") -> ConfigDict:
    backbone_size, image_size, seed, texture_probability, settings = choose_variant(STAGES, stage)
    config = get_preset(f"scout_dinov2_{backbone_size}")
    config.update(image_size=image_size, seed=seed)
    config.model.drop_path = 0.1
    config.train.augmentation = partial(augment_strongly, texture_probability=texture_probability)
    config.train.update(batch_size=16, warmup_steps=100, mosaic=0.35, frozen_layers=1)
    config.train.update(settings)
    return config
