"""Scout: a DINOv2 backbone with a lightweight decoder. It was designed for this project and has no paper."""
