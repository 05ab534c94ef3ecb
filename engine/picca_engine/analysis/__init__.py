"""Measurements of trained models: the audit, and accuracy under perturbed prompts."""
