"""One backend's run, saved to be compared on another machine or version."""
