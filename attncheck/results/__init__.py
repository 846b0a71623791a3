"""Results and what follows from them: reports as data, known faults, diffs and merged shards. No torch."""
