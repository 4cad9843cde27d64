"""Breakpoints and labeled tensor printing for `python -m reference`. The model code contains no hooks for them."""
