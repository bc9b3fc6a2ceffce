"""Label files, a module for each format. Each gives plain records to the one set of checks."""

from .coco import read_coco
