"""Training runs from end to end: the request, its resolved settings, the run directory, and the commands' logic."""
