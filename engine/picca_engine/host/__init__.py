"""What the machine offers: GPUs, cores and the cache folder. No torch."""
