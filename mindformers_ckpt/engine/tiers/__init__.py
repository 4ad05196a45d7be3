"""The local tier: steps in each host's own folder, with a copy on another host. See docs/tiers.md."""
