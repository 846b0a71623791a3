"""Planning a run, and carrying it out in isolated workers. Only `worker`, `executor` and `top_up` import torch."""
