"""The run folder, its checkpoints, metrics and live status."""
