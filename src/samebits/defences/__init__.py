"""Ways to make backends agree, or splits harder to find. One file per defence."""
