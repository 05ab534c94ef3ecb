"""An engine process: start-up, monitoring, ending and ranks."""
