"""Correct Transformers in many styles, and in the TOML files, bugs to inject into them.

Each model file has a `Model` that takes no arguments. It may also define the `call`, the `PAD` and the other
`CHECK_OPTIONS` that `check_model` needs for it.
"""
