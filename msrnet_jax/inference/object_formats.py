"""The names of the formats in which `predict` writes objects. The argument parser imports this module."""

OBJECT_FORMATS = {
    "coco": "a COCO file with exact run-length encoded masks",
    "coco-polygons": "a COCO file with polygons, for labeling tools",
    "coco-results": "a results list for COCOeval, with the IDs of --image-ids",
    "csv": "one row per object",
    "labelme": "a directory of images and LabelMe files",
    "yolo": "a directory of images and YOLO segmentation labels",
}
