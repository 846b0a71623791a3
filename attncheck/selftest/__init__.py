"""Measures the harness itself: faults caught and false alarms, for each rule."""
