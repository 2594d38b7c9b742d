"""An ONNX file as a PyTorch module, so that it has a float64 reference, a rounding envelope and gradients."""
