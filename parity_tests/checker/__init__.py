"""The checkers for users' own code."""
