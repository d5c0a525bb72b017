"""Converts a traced graph to an ONNX file, using only operators for which ONNX Runtime also has GPU kernels."""

from fedwatt_export.to_onnx import kernels  # noqa: F401  (which registers its lowerings)
