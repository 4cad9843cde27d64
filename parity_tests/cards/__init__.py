"""A GPU simulator, which runs the CUDA branches of the production code on CPU tensors.

It tests the logic of those branches. It does not test speed, drivers or compiler output.
"""
