"""The picca-tui command and its screens."""
