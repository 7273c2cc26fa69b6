"""Dataset discovery and validation: directory layouts, image and mask pairs, and prepared data."""
