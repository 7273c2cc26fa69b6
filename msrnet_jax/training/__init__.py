"""Training: losses, the optimizer, the training step and the training loop."""
