"""What a model is for: how it is driven, and what its answer is."""
