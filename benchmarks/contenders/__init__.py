"""One module per contender. Each runs in a process of its own, and prints its timings as JSON."""
