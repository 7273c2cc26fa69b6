"""The rules that select which mask values belong to the object."""

import re

from msrnet_jax.errors import InputError

MASK_RULES = {"threshold": "object is above 128", "labels": "object is 1 to 128", "nonzero": "object is above 0"}
"""The description of each named rule."""

VALUES_PREFIX = "values:"
"""The prefix of a rule that lists the object's values explicitly, such as `values:1,3`."""


def describe_mask_rule(rule: str) -> str:
    """Return a description of `rule` for messages, such as "object is above 128"."""
    return MASK_RULES.get(rule) or f"object is {rule.removeprefix(VALUES_PREFIX)}"


def parse_object_values(text: str) -> tuple[list[tuple[int, int]], list[int]]:
    """Parse an `--object-values` list such as `1,3-5,#b46e1e`.

    Returns:
        The inclusive `(low, high)` ranges of gray levels, and the colors as 0xRRGGBB integers.
    """
    ranges, colors = [], []
    for item in text.replace(" ", "").split(","):
        if match := re.fullmatch(r"(\d+)(?:-(\d+))?", item):
            ranges.append((int(match[1]), int(match[2] or match[1])))
        elif re.fullmatch("#[0-9a-fA-F]{6}", item):
            colors.append(int(item[1:], 16))
        else:
            raise InputError(
                f"--object-values takes gray levels, ranges and colors, such as 1,3-5,#b46e1e; got {item!r}."
            )
    return ranges, colors
