"""Turning a task into batches on the device, with the caches that make that cheap."""
