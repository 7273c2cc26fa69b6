"""The checks of `msrnet doctor`. They require no dataset, no download and no PyTorch."""
