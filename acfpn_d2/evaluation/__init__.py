"""Scoring a model on a dataset."""

from .evaluator import Evaluator

__all__ = ["Evaluator"]
