"""The graph for CUDA and WebGPU: ONNX Runtime's fused operators, on one sequence."""
