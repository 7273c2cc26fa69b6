"""Inference: the pre- and postprocessing pipeline, the `Predictor` that runs a model, and the output files."""
