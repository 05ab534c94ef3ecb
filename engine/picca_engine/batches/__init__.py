"""From a task to batches on the device."""
