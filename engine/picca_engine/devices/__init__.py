"""Devices, precision, ranks and CUDA graphs."""
