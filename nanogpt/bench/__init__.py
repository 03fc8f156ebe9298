"""Speed, memory and quality, measured beside stock baselines."""
