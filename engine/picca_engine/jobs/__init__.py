"""Work other than training that a command hands to an engine process."""
