"""Synthetic camouflage scenes, whose objects have the background's colors but a finer texture."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image


def generate_scene(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a uint8 image of shape (size, size, 3) with one to three objects, and its boolean (size, size) mask."""
    base_color = rng.uniform(70, 170) + rng.uniform(-35, 35, 3)
    palette = base_color + np.linspace(-55, 55, 4)[:, None] + rng.uniform(-18, 18, (4, 3))
    mask = np.any([_generate_blob(rng, size) for _ in range(rng.integers(1, 4))], axis=0)
    grid_size = rng.uniform(9, 13)
    object_texture = _generate_noise(rng, size, grid_size * rng.uniform(2.0, 2.6))
    background_texture = _generate_noise(rng, size, grid_size)
    texture = np.where(mask, object_texture, background_texture)
    image = palette[np.digitize(texture, (-0.6, 0, 0.6))] + 12 * _generate_noise(rng, size, 3)[..., None]
    image = cv2.GaussianBlur(image, (0, 0), 0.6) + rng.normal(0, 4, image.shape)
    return image.clip(0, 255).astype(np.uint8), mask


def write_scenes(directory: Path, count: int, seed: int, size: int = 128) -> None:
    """Write `count` scenes to `directory/images` and `directory/masks`. The same `seed` gives the same files."""
    for index in range(count):
        image, mask = generate_scene(np.random.default_rng([seed, index]), size)
        for subdirectory, pixels in (("images", image), ("masks", mask)):
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(directory / subdirectory / f"scene_{index:04}.png", compress_level=1)


def _generate_noise(rng: np.random.Generator, size: int, grid_size: float) -> np.ndarray:
    """Upsample a square grid of Gaussian noise to (size, size)."""
    return cv2.resize(rng.standard_normal((round(grid_size),) * 2), (size, size), interpolation=cv2.INTER_CUBIC)


def _generate_blob(rng: np.random.Generator, size: int) -> np.ndarray:
    """Return the mask of a disk whose radius is perturbed by three harmonics."""
    rows, columns = np.mgrid[:size, :size] / size - rng.uniform(0.2, 0.8, (2, 1, 1))
    angle = np.arctan2(rows, columns)
    perturbation = sum(rng.uniform(0, 0.4 / n) * np.cos(n * angle + rng.uniform(0, 2 * np.pi)) for n in (2, 3, 5))
    return np.hypot(rows, columns) < rng.uniform(0.11, 0.24) * (1 + perturbation)
