"""A real Ray cluster of two nodes on loopback, with one CPU each, in a process of its own."""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace

import psutil

from attncheck.workers.cluster import LOOPBACK_ENV, without_api_server

# A dead node is noticed in two seconds instead of twenty.
_QUICK_HEALTH = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "400"}


@contextmanager
def two_nodes(**node_env):
    from run.ci_project import end

    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:  # short: it holds sockets
        env = LOOPBACK_ENV | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_TMPDIR": folder}
        own = os.environ | env | node_env | _QUICK_HEALTH | {"TMPDIR": folder}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with psutil.Popen([sys.executable, "-P", __file__], env=own, **pipes) as keeper:
            try:
                address, raylet = keeper.stdout.readline().split()

                def kill_second_node():
                    node = psutil.Process(int(raylet))
                    end([node, *node.children(recursive=True)])

                yield SimpleNamespace(address=address, env=env, kill_second_node=kill_second_node)
            finally:
                end([*keeper.children(recursive=True), keeper])


def main():
    from ray.cluster_utils import Cluster

    cluster, options = Cluster(), {"node_ip_address": "127.0.0.1", "resources": {"TPU": 0}}
    os.environ["NODE"] = "head"
    with without_api_server():
        cluster.add_node(include_dashboard=False, no_monitor=True, include_log_monitor=False, **options)
    os.environ["NODE"] = "doomed"
    second = cluster.add_node(**options)
    print(cluster.address, second.all_processes["raylet"][0].process.pid, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
