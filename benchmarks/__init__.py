"""Benchmarks that time twinformer and a baseline in one run. See `python -m benchmarks --help`."""
