"""Where a job runs, and for how long: on this machine, or on ZeroGPU."""
