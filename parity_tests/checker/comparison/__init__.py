"""`compare_models`: finds the first operation at which two implementations of a model diverge."""
