"""Faulty kernels, one file for each class of fault. Each overrides a step or two of a correct kernel."""
