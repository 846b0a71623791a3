"""Searches that choose each next case from the results so far."""
