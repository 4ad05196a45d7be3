"""The local tier beside its peers and its root. docs/tiers.md explains the method."""
