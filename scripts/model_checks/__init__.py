"""The measurements of `check_trained.py`."""
