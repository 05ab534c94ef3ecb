"""The app's screens: which panels go where, and what the keys do."""
