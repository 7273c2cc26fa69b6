"""Export of self-contained models for other runtimes. Each export is verified against `predict` before it is saved."""
