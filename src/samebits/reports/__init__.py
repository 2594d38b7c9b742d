"""Render results. Nothing here computes one."""
