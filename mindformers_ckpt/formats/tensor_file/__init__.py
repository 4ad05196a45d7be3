"""The checksummed safetensors file: its header, its writer and its reader."""
