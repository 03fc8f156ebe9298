"""From a source of text to an ordered, resumable stream of tokens."""
