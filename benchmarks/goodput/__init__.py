"""The share of time that a job which is killed every so often spends on useful steps."""
