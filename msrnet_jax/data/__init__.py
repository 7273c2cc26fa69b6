"""Training input: data splits, the batch pipeline and the `data check` report. No module here imports JAX."""
