"""The ONNX graph for the CPU provider."""
