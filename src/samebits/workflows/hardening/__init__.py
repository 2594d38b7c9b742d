"""`harden`: try each defence, attack it, and recommend one."""
