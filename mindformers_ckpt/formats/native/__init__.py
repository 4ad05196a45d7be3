"""Our own format: tensor files, and a manifest that says who wrote what."""
