"""The run folder, its checkpoints, its copy on the Hub, and exports."""
