"""The kernels under test: the interface, the registry, bare functions, and one file for each library.

Importing this package, or `spec`, does not import torch.
"""
