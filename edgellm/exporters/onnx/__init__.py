"""The ONNX graph of a step."""
