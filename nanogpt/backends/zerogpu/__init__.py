"""The ZeroGPU back end: booking, quota, scheduler errors, the worker's set-up, and deploying a Space."""
