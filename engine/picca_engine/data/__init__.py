"""Finding and reading tasks on disk. No torch, so that a check starts at once."""
