"""The standards by which outputs are judged: outputs in, findings out."""
