"""One run on several processes, which torchrun starts. Rank 0 leads, and alone writes the run folder."""
