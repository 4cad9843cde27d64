"""The run report, the `explain` page and the TensorBoard log."""
