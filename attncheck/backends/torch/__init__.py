"""The attention kernels that come with PyTorch."""
