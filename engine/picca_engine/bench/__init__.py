"""`picca-tui bench`: our step, geometry and evaluation, each timed in turn with a plain baseline."""
