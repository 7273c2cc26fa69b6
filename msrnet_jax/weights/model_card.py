"""The model card of a saved model, for the Hugging Face Hub."""

import re
import string

from msrnet_jax.config.sources import list_custom_code
from msrnet_jax.weights.lineage import find_base_model
from msrnet_jax.weights.stored import TrainedModel, serialize_public_config

TEMPLATE = """---
{{ card_data }}
---

# {{ title }}

A camouflaged object detection model: {{ name }}, with image size {{ image_size }} and {{ parameter_count }} million \
parameters. The full training config is in the metadata of `model.safetensors`.

## Usage

Run this in the directory that contains this card. `hf download OWNER/NAME --local-dir DIR` downloads it from the Hub.

```python
import msrnet_jax

model = msrnet_jax.load("model.safetensors"{% if is_custom %}, config={{ config_literal }}{% endif %})
probabilities = model.predict("photo.jpg")
```

{% if not is_custom -%}
`msrnet_jax.load("OWNER/NAME")` also loads the model directly from the Hub.
{%- elif has_code -%}
This model has custom code, and loading it runs the Python files in `code/`. Read them first.
{%- else -%}
This model has custom code, which is not included. Save the config file that defines it as `code/config.py`.
{%- endif %}

## Origin and license

The backbone is {{ backbone }}. Training started from {{ initial_weights }}.
{%- if base_model %} The base model is {{ base_model_text }}, whose license terms also apply.{% endif %}

{% if license -%}
The license of this model is `{{ license }}`.
{%- if "nc" in license.split("-") %} **It is not for commercial use.**{% endif %}
{%- if "sa" in license.split("-") %} Models that derive from it must have the same license.{% endif %}
{%- else -%}
No license is recorded for this model.
{%- endif %} The terms of its training data also apply.

"""
MARKDOWN_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}]")


def render_model_card(model: TrainedModel, title: str, config_source: str | None) -> str:
    """Return the text of the model card.

    Args:
        model: The config and weights to describe.
        title: The card's heading, as plain text.
        config_source: The `config` argument that loads a custom model, or None if its code is not included.
    """
    from huggingface_hub import ModelCard, ModelCardData

    config = model.config
    fields = serialize_public_config(config)
    card_data = ModelCardData(
        base_model=find_base_model(fields),
        license=config.license,
        library_name="msrnet_jax",
        pipeline_tag="image-segmentation",
        tags=["camouflaged-object-detection", "jax"],
    )
    backbone_descriptions = {"imagenet": "the backbone's default pretrained weights", "none": "random weights"}
    initial_weights = fields["init"] or fields["backbone_weights"]
    card = ModelCard.from_template(
        card_data,
        template_str=TEMPLATE,
        title=escape_markdown(title),
        name=escape_markdown(config.name),
        image_size=config.image_size,
        parameter_count=f"{sum(array.size for array in model.weights.values()) / 1e6:.1f}",
        is_custom=bool(list_custom_code(config.model)),
        has_code=config_source is not None,
        config_literal=repr(config_source or "code/config.py"),
        backbone=escape_markdown(config.model.backbone_name),
        base_model_text=escape_markdown(card_data.get("base_model") or ""),
        initial_weights=backbone_descriptions.get(initial_weights) or escape_markdown(initial_weights),
    )
    return str(card)


def escape_markdown(text: str) -> str:
    """Return Markdown that renders as `text` on one line, with no link, image, HTML or formatting."""
    return MARKDOWN_PUNCTUATION.sub(r"\\\g<0>", " ".join(text.split()))
