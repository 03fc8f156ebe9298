"""Decides a run's settings and estimates its cost, before any device time is spent. Every default is here."""
