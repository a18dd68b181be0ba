"""`hvdtrain launch`: run a command under mpirun, and after a failure relaunch it on the remaining hosts."""
