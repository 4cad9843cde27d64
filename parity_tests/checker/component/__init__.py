"""`check`: compares one function or module with the corresponding component of the oracle."""
