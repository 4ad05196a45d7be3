"""One line each that moves a job of another trainer onto this library. They use only its public names."""
