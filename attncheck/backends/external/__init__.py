"""One adapter file for each external library. A library is imported in `Backend.setup`, never before."""
