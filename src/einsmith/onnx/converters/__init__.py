"""A function for each ONNX operator, which adds its operations to a graph."""
