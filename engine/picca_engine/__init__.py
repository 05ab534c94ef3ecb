"""Continual fine-tuning of image-text models with PI-CCA."""
