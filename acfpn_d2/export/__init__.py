"""A trained detector as a file for a runtime, or as a checkpoint to share."""

from .command import export_onnx, share_checkpoint
