"""Holds results as data, and derives known faults, diffs and merged reports from them. Nothing here imports torch."""
