"""Programs that `benchmarks.commands` runs in new Python processes."""
