"""Defaults that the functions and the command line share. Importing this does not import PyTorch."""

NEW_TOKENS = 16
DECODE = 4
"""Prompts that every backend also decodes token by token."""
TIMEOUT = 120.0
"""Seconds after which a backend that is working on one batch has hung."""
BUDGET = 120.0
SEARCH_SAMPLES = 16
ATTACK_BUDGET = 20.0
HARDEN_LIMIT = 256
SCAN_BUDGET = 60.0
PROBES = 32
FAIL_ON = ("fault", "flips", "nan", "suspicious")
