"""Load the models that users have."""
