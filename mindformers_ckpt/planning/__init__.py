"""Who writes what, and which stored bytes fill which box. Pure and deterministic."""
