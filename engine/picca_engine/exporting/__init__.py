"""A run's model as files that other libraries load."""
