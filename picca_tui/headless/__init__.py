"""Runs without the dashboard. `folders.line_up`, then `scheduler.run_entries`, is the way in."""
