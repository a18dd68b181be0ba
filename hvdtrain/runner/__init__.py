"""`hvdtrain run` on one rank: rank 0 runs the script as `python` would, and the others serve its steps."""
