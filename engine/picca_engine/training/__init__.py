"""The loop over tasks and steps."""
