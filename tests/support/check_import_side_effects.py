"""Fail if importing msrnet_jax changes a global setting or initializes a JAX backend. Run this in a new process."""

import importlib
import logging
import os
import signal
import sys
import threading
import warnings

import jax
import PIL.Image

DEPENDENCIES = (
    "cv2",
    "flax.nnx",
    "grain",
    "ml_collections",
    "optax",
    "orbax.checkpoint.experimental.v1",
    "tensorboardX",
)
"""These are imported first, so that their own side effects are not counted."""


def get_global_settings():
    loggers = map(logging.getLogger, ("", "absl", "msrnet_jax"))
    return {
        "environment": dict(os.environ),
        "warning_filters": list(warnings.filters),
        "jax_config": dict(jax.config.values),
        "max_image_pixels": PIL.Image.MAX_IMAGE_PIXELS,
        "hooks": (sys.excepthook, sys.unraisablehook, threading.excepthook, signal.getsignal(signal.SIGTERM)),
        "loggers": [(logger.level, list(logger.handlers)) for logger in loggers],
    }


def main():
    for module_name in DEPENDENCIES:
        importlib.import_module(module_name)
    expected = get_global_settings()

    import msrnet_jax
    from msrnet_jax.models import MSRNet  # noqa: F401

    for name in msrnet_jax.__all__:  # The public names are imported lazily.
        getattr(msrnet_jax, name)
    for name, value in get_global_settings().items():
        assert value == expected[name], f"Importing msrnet_jax changed {name}."
    jax.config.update("jax_num_cpu_devices", 3)  # This raises if a backend is already initialized.


if __name__ == "__main__":
    main()
