"""Searches choose each next case from the results so far. They run beside the supervisors and import no torch."""
