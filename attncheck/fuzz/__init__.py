"""Draws cases inside a backend's domain for as long as it is asked to, and lets their results steer the next ones."""
