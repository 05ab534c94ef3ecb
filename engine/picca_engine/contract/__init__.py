"""What passes between an engine and its viewers: the run folder, its events and results. No torch."""
