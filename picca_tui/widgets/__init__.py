"""Widgets that put drawings on the screen."""
