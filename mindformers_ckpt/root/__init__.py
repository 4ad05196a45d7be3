"""What a root holds, and how it changes: the catalog, the commit and retention."""
