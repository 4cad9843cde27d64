"""`check_decoding`: compares decoding with a key-value cache against the full forward pass."""
