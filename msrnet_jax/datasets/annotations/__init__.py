"""Datasets whose masks are stored as COCO, LabelMe or YOLO annotations."""
