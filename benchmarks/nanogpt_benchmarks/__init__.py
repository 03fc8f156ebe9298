"""What `nanogpt bench` runs: speed, memory and quality, measured beside stock baselines."""
