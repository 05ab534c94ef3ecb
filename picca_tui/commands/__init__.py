"""Argument parsing only. The work is imported inside each function, so that a command loads only its own."""
