"""`scan`: were these weights shaped to exploit the difference between backends? One file per signal."""
