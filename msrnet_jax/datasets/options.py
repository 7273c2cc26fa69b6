"""The options that control how a dataset is read."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msrnet_jax.errors import InputError, check_choice
from msrnet_jax.images.mask_rules import MASK_RULES, VALUES_PREFIX, parse_object_values

FIELD_TYPES: dict[str, Any] = {
    "image_folder": str | None,
    "mask_folder": str | None,
    "keep_noncam": bool,
    "allow_unpaired": bool,
}


@dataclass(frozen=True)
class DataOptions:
    """Dataset options. Each field is the command-line flag of the same name."""

    split: str | None = None
    """The split to read if there are several: `train`, `val` or `test`. `both` reads each as a separate dataset."""
    image_folder: str | None = None
    """The name of the image directory, if it is not a standard one."""
    mask_folder: str | None = None
    """The name of the mask directory, if it is not a standard one."""
    mask_rule: str = "auto"
    """A key of `MASK_RULES`, or `auto` to infer the rule from the masks."""
    object_values: str | None = None
    """The mask values that belong to the object, such as `1,3-5,#b46e1e`. Overrides `mask_rule`."""
    categories: str | int | Sequence[str | int] | None = None
    """The names or IDs of the annotation categories that are objects, such as `fish,3`. The default is all."""
    keep_noncam: bool = False
    """Whether to keep COD10K's images that contain no camouflaged object."""
    allow_unpaired: bool = False
    """Whether to skip unpaired files instead of raising an error."""

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], **defaults: Any) -> "DataOptions":
        """Build options from a caller's `keywords` and `defaults`. An unknown keyword raises `InputError`."""
        for name in keywords:
            check_choice("A data option's name", name, cls.__dataclass_fields__)
        return cls(**{**defaults, **keywords})

    def __post_init__(self) -> None:
        check_choice("split", self.split or "both", ("train", "val", "test", "both"))
        check_choice("mask_rule", self.mask_rule, ("auto", *MASK_RULES))
        if self.object_values is not None:
            parse_object_values(str(self.object_values))
        if self.categories is not None and not (self.category_names and all(self.category_names)):
            raise InputError(f"categories must list names or IDs, such as 'fish,3'; got {self.categories!r}.")
        for name, expected_type in FIELD_TYPES.items():
            if not isinstance(value := getattr(self, name), expected_type):
                kind = "True or False" if expected_type is bool else "a directory name"
                raise InputError(f"{name} must be {kind}; got {value!r}.")

    @property
    def category_names(self) -> list[str]:
        """`categories` as a list of strings, which is empty if it is None or has an invalid type."""
        items = str(self.categories).split(",") if isinstance(self.categories, str | int) else self.categories
        return [str(item).strip() for item in items] if isinstance(items, Collection) else []

    @property
    def rule(self) -> str:
        """The effective mask rule: `object_values` as a rule if it is set, otherwise `mask_rule`."""
        return self.mask_rule if self.object_values is None else f"{VALUES_PREFIX}{self.object_values}"
