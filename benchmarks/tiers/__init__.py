"""The local tier beside its peers, its root and plain TCP."""
