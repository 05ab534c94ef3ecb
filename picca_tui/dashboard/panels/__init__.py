"""What each panel shows: functions from a run, and the room there is, to a `Drawing`."""
