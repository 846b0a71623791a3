"""Time and peak memory of planning a large product: python benchmarks/planning.py [--cases 1000000].

`attncheck cases` validates every case, works out its checks and prints its id. The peer only crosses the same values
with `itertools.product`, keeps each combination as a dict, as a parametrised test does, and prints it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

AXES = {
    "dtype": ["fp16", "bf16"],
    "heads": [2, 4],
    "dim": [32, 64, 96, 128, 256],
    "causal": ["none", "bottom_right"],
    "kv_len": list(range(1, 251)),
}
CASES_PER_Q_LEN = 10_000  # the product of the sizes above
PEER = """
import itertools, sys, tomllib
with open(sys.argv[1], "rb") as file:
    grid = tomllib.load(file)["grid"][0]
cases = [dict(zip(grid, values)) for values in itertools.product(*grid.values())]
sys.stdout.writelines(",".join([f"{axis}={x}" for axis, x in case.items()]) + "\\n" for case in cases)
"""


def measure(*arguments):
    """Lines printed, CPU seconds and peak MiB of one Python process."""
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        lines = sum(chunk.count(b"\n") for chunk in iter(lambda: process.stdout.read(2**20), b""))
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the measured process failed")
    return lines, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=1_000_000)
    grid = AXES | {"q_len": list(range(1, max(parser.parse_args().cases // CASES_PER_Q_LEN, 1) + 1))}
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder) / "product.toml"
        config.write_text("[[grid]]\n" + "".join(f"{axis} = {values}\n" for axis, values in grid.items()))
        peer = measure("-c", PEER, config)
        ours = measure("-m", "attncheck", "cases", "--config", config)
    for name, (lines, seconds, memory) in (("itertools.product", peer), ("attncheck cases", ours)):
        print(f"{name:<18} {lines:>10,} cases {seconds:6.1f} s of CPU {memory:6.0f} MiB")
    print(f"attncheck takes {ours[1] / peer[1]:.1f}x the peer's time and {ours[2] / peer[2]:.1f}x its memory")


if __name__ == "__main__":
    main()
