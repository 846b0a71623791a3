"""Warm verdicts: one engine judges kernel after kernel, for `attncheck serve` and `attncheck run --watch`."""
