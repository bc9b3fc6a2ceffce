"""From label files to checked datasets, and from those to training samples."""

from .catalog import register_coco, register_dataset
from .classes import Classes
from .dataset import Dataset
from .images import read_image
from .samples import Mapper
from .sources import read_dataset
