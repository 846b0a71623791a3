"""The length of each sequence in a case."""

from attncheck.cases.case import Case
from attncheck.cases.rng import Rng


def sequence_lengths(case: Case) -> list[tuple[int, int]]:
    """Returns each sequence's query and key count. `q_len` and `kv_len` are the longest, and one sequence has both."""
    if case.storage == "dense":
        return [(case.q_len, case.kv_len)] * case.batch
    rng = Rng(case.seed, "lengths", case.batch, case.q_len, case.kv_len)

    def up_to(longest: int) -> list[int]:
        return [longest if case.lengths == "full" or not b else 1 + rng.below(longest) for b in range(case.batch)]

    keys = up_to(case.kv_len)
    queries = list(keys) if case.square else up_to(case.q_len)
    if case.lengths == "extend":  # the queries are the last keys; the third sequence has no keys before them
        queries = queries if case.packed_queries else [case.q_len] * case.batch
        keys = [n if b == 2 else max(n, m) for b, (n, m) in enumerate(zip(queries, keys, strict=True))]
    if case.lengths == "empty":
        keys[1] = 0
        if case.batch > 2:
            queries[2] = 0
        if case.batch > 3:
            queries[3] = keys[3] = 0
    return [(queries[b] if case.packed_queries else case.q_len, keys[b]) for b in rng.shuffled(range(case.batch))]
