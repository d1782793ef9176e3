"""ONNX models as graphs of the operator library. It needs the `onnx` package, and no PyTorch."""
