"""The base model and the license that weights inherit from those that their training started from."""

import logging
from collections.abc import Mapping
from typing import Any

from msrnet_jax.config.schema import Config
from msrnet_jax.models.catalog import PRETRAINED_WEIGHTS
from msrnet_jax.weights.hub import is_hub_name, list_packaged_models

log = logging.getLogger(__name__)


def find_base_model(fields: Mapping[str, Any]) -> str | None:
    """Return the Hub repository that weights with the serialized config `fields` derive from, or None if unknown."""
    if fields["base_model"]:
        return fields["base_model"]
    if fields["init"] in list_packaged_models() or (not fields["init"] and fields["backbone_weights"] == "imagenet"):
        return _get_repository(PRETRAINED_WEIGHTS.get(fields["model"]["backbone"]))
    return None if fields["init"] else _get_repository(fields["backbone_weights"])


def resolve_lineage(config: Config, init_fields: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the `license` and `base_model` of a new run: those that `config` sets, or else those of `config.init`.

    Args:
        config: The config of the run.
        init_fields: The config stored with `config.init`, or None if there is none.
    """
    base_model = config.base_model or _get_repository(config.init) or (init_fields and find_base_model(init_fields))
    inherited_license = init_fields and init_fields["license"]
    if inherited_license and config.license not in (None, inherited_license):
        log.warning(
            f"license={config.license} replaces {inherited_license}, the license of {config.init}, whose terms still "
            "apply to weights that are trained from it."
        )
    return {"license": config.license or inherited_license, "base_model": base_model}


def _get_repository(source: str | None) -> str | None:
    """Return the Hub name `source` without its revision, or None for any other source."""
    return source.partition("@")[0] if source and is_hub_name(source) else None
