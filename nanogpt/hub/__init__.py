"""Runs on the Hub: their repos, the mirror that pushes to them, and the list of runs."""
