"""Load the inputs that users have and stream them as calls."""
