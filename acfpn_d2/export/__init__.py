"""A whole detector as one ONNX file, checked against torch before it is kept."""

from .onnx_file import export_onnx
