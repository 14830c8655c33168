"""One step of any policy is exported to ONNX here. Read step, draws, graph and check."""
