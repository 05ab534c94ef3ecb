"""Scoring a model under each protocol."""
