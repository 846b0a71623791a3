"""Exports a suite's inputs for a program in any language, and judges the outputs that it writes."""

from attncheck.judge.exports.outputs import StoredOutputs

__all__ = ["StoredOutputs"]  # each export's backend.py imports it from here
