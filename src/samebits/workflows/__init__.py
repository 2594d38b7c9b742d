"""Jobs that join several capabilities."""
