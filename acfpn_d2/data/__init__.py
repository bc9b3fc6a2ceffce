"""Reading and checking datasets, and the demo's generated one."""

from .catalog import register_coco, registered_dataset
from .dataset import Dataset
from .images import read_image
from .mapper import Mapper
from .reader import read_coco

__all__ = ["Dataset", "Mapper", "read_coco", "read_image", "register_coco", "registered_dataset"]
