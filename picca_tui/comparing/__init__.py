"""Runs side by side: what the compare command prints and the compare screen draws."""
