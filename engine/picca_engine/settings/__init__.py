"""Profiles: their tables, overrides and continuation. No torch."""
