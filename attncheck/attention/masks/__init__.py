"""The options that hide keys, one file each."""
