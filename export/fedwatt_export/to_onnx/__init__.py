"""From a traced graph to an ONNX file, using only operators that also have GPU kernels."""
