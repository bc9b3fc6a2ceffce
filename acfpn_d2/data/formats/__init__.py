"""Label files, a module for each format. Each gives plain records to the one set of checks."""

from .detection import FORMATS, find_parts, has_labels
