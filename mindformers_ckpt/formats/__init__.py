"""The tensor file, and one module or folder for each format of checkpoint."""
