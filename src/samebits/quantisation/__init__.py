"""Open a quantised model, and lay its layers beside those of the float model."""
