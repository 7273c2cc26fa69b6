"""The writers of detected objects, one module per file format. `inference.objects` selects one."""
