"""What attention computes: the problem, its outputs, and one file for each option."""
