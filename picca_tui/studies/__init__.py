"""Studies: the variants of a profile that an experiment needs, their runs, and what those show."""
