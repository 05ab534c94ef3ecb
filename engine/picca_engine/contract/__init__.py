"""What the engine and its viewers agree on: settings, events, the run folder. No torch."""
