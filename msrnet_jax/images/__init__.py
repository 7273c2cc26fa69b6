"""Image I/O and NumPy image processing: decoding, masks, predictions, video, drawing and resizing."""
