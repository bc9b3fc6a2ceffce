"""From label files to checked datasets, and from those to training samples."""

from .catalog import register_coco
from .classes import Classes
from .dataset import Dataset
from .formats import read_coco
from .images import read_image
from .samples import Mapper
