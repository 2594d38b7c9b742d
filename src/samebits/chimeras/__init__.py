"""Search for valid inputs on which backends give different answers."""
