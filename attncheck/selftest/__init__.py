"""Measures the harness itself: faults caught and false alarms, for each rule."""

from attncheck.selftest.measure import run_selftest
from attncheck.selftest.printing import print_selftest
from attncheck.selftest.scores import SelftestReport

__all__ = ["SelftestReport", "print_selftest", "run_selftest"]
