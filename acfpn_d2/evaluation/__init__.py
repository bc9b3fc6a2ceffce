"""Scoring a model on a dataset, and saying why it fails."""
