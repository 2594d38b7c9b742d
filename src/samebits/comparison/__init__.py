"""Decide whether backends agree, against a float64 reference."""
