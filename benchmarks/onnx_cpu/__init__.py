"""Whole models on the CPU, beside ONNX Runtime."""
