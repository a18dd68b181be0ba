"""`hvdtrain run` on one rank: a script that knows nothing of ranks, with its side effects happening once."""
