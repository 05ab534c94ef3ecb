"""Ways of learning a stream of tasks, one to a file."""
