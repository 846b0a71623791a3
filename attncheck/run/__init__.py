"""Plans a run and carries it out in isolated workers. Only `single` imports torch."""
