"""Where a backend runs: in this process, in a child process or on Ray."""
