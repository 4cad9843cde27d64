"""Comparisons of the PyTorch twin with the NumPy oracle, shared by `twinformer check`, `train` and the tests."""
