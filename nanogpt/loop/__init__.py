"""The loop that calls chunk after chunk, and all that knows ZeroGPU."""
