"""Runs without the dashboard. `scheduler.run_batch` is the way in."""
