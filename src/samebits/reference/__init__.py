"""The float64 run of a model, and how far rounding alone can move it."""
