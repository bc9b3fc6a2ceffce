"""From a trained model and images to detections, pictures and result files."""

from .detections import Detections
from .predictor import Predictor
