"""Runs without the dashboard. `lineup.line_up`, then `scheduler.run_entries`, is the way in."""
