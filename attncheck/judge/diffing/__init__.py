"""Compares two captures of a model."""
