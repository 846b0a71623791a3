"""Finds the line of a Triton kernel that touches memory which it should not, by running it under the interpreter."""

from attncheck.diagnose.memory.rerun import AccessFinder

__all__ = ["AccessFinder"]
