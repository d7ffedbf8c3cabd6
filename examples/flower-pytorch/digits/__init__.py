"""Handwritten digits, trained with Flower and PyTorch."""
