"""Eager PyTorch with its matrix products done by a chosen linear algebra library."""
