"""Weights files: reading them, fitting them to a model, and what ours hold."""

from .fitting import load_exactly, load_for_training
from .reading import read_weights
from .weights import Weights
