"""Typed settings, the presets, and the rules that derive one setting from another."""
