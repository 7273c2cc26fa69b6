"""Reference implementations of the augmentations and of resizing, in plain Pillow and OpenCV like the authors' code.

The tests compare the package with them, and the `input` benchmark runs them in its `DataLoader`. Do not optimize them.
"""

import cv2
import numpy as np
from PIL import Image, ImageEnhance

ENHANCEMENT_RANGES = (
    (ImageEnhance.Brightness, 5, 15),
    (ImageEnhance.Contrast, 5, 15),
    (ImageEnhance.Color, 0, 20),
    (ImageEnhance.Sharpness, 0, 30),
)


def augment_msrnet(image, mask, random):
    values = np.arange(256, dtype=np.float32)
    if random.random() < 0.5:
        image, mask = cv2.flip(image, 1), cv2.flip(mask, 1)
    if random.random() < 0.5:
        height, width = mask.shape
        matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), random.uniform(-90, 90), 1)
        image, mask = (
            cv2.warpAffine(array, matrix, (width, height), flags=interpolation, borderMode=cv2.BORDER_REPLICATE)
            for array, interpolation in ((image, cv2.INTER_LINEAR), (mask, cv2.INTER_NEAREST))
        )
    if random.random() < 0.5:
        contrast, brightness = random.uniform(-0.1, 0.1, 2)
        image = cv2.LUT(image, (values * (1 + contrast) + 255 * brightness).clip(0, 255).astype(np.uint8))
    if random.random() < 0.5:
        hue, saturation, value = random.uniform(-1, 1, 3) * (5, 10, 10)
        table = np.dstack([(values + hue) % 180, values + saturation, values + value]).clip(0, 255).astype(np.uint8)
        image = cv2.cvtColor(cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), table), cv2.COLOR_HSV2RGB)
    return image, mask


def augment_atdmnet(image, mask, random):
    if random.random() < 0.5:
        image, mask = cv2.flip(image, 1), cv2.flip(mask, 1)
    box = []
    for length in mask.shape:
        removed_count = min(int(random.integers(1, 31)), length - 1)
        box.append(slice(removed_count // 2, removed_count // 2 + length - removed_count))
    image, mask = Image.fromarray(image[*box]), Image.fromarray(mask[*box])
    if random.random() < 0.2:
        degrees = int(random.integers(-15, 15))
        image, mask = (x.rotate(degrees, Image.Resampling.BICUBIC) for x in (image, mask))
    for enhancer, min_tenths, max_tenths in ENHANCEMENT_RANGES:
        image = enhancer(image).enhance(int(random.integers(min_tenths, max_tenths + 1)) / 10)
    mask = np.array(mask)
    noise_indices = random.integers(mask.size, size=int(0.0015 * mask.size))
    mask.flat[noise_indices] = 255 * random.integers(2, size=len(noise_indices))
    return np.asarray(image), mask


AUGMENTATIONS = {"msrnet": augment_msrnet, "atdmnet": augment_atdmnet}


def resize_sample(image, mask, views):
    """Return the uint8 views and the float32 target, resized with Pillow if `views.antialias`, else with OpenCV."""

    def resize(array, shape):
        if views.antialias:
            return np.array(Image.fromarray(array).resize(shape[::-1], Image.Resampling.BILINEAR))
        return cv2.resize(array, shape[::-1], interpolation=cv2.INTER_LINEAR)

    target = resize(mask if views.antialias else mask.astype(np.float32), views.shapes[views.main])
    return [resize(image, shape) for shape in views.shapes], target[..., None] / np.float32(255)
