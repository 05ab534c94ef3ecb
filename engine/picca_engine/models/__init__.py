"""Dual encoders and their LoRA adapters."""
