"""One Typer command to a file. Heavy imports stay inside the functions, so that --help is instant."""
