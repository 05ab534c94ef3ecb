"""What `import picca_engine` offers."""
