"""Devices, ranks and seeded randomness."""
