"""Find where two backends part: the layer, the operator and the compiler stage."""
