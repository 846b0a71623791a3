"""A template process imports torch once, and workers are forked from it, so that a lost one is replaced at once.

The template never opens a device and never runs a user's code. Each worker has a watcher as its parent, which writes
the worker's process id to a pipe, and later its exit status.
"""

import contextlib
import ctypes
import functools
import gc
import importlib
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

NUMBER = struct.Struct("i")  # on the watcher's pipe
PRELOAD = "ATTNCHECK_PRELOAD"  # the variable that names a further module for the template to import
_DESCRIPTORS = 4  # for one worker: its pipe, its phase cell, its log, and the watcher's pipe
_PR_SET_PDEATHSIG = 1
_BOOT = "import sys, json; sys.path[:] = json.loads(sys.argv[1]); from attncheck.workers.template import serve; serve()"
_FORK_ON_MACOS = {"OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES"}

_templates: "weakref.WeakValueDictionary[str, Template]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


@functools.cache
def _spawner() -> ThreadPoolExecutor:
    """Returns the one thread that starts templates. Linux ends a template when the thread that started it ends."""
    return ThreadPoolExecutor(1, "attncheck-spawner")


class Template:
    """It lasts for as long as something refers to it."""

    def __init__(self, env: Mapping[str, str]) -> None:
        self._requests, theirs = socket.socketpair()
        with theirs:
            arguments = [json.dumps(sys.path), str(theirs.fileno()), str(os.getpid())]
            start = functools.partial(
                subprocess.Popen,
                [sys.executable, "-P", "-c", _BOOT, *arguments],
                env={**env, **_FORK_ON_MACOS},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
            self.process = _spawner().submit(start).result()
        weakref.finalize(self, _end, self.process, self._requests)

    def fork(self, descriptors: Sequence[int]) -> None:
        """Asks for a worker, and does not wait for it. If the template has died, the watcher's pipe just closes."""
        with contextlib.suppress(OSError):
            socket.send_fds(self._requests, [b"w"], descriptors)


def _end(process: "subprocess.Popen[Any]", requests: socket.socket) -> None:
    requests.close()
    process.kill()
    process.wait()


def template_for(env: Mapping[str, str]) -> Template:
    """Returns a template with these variables, and with this process's others, its folder and its import path."""
    env = {**os.environ, **env}
    key = json.dumps([env, os.getcwd(), sys.path])
    with _lock:
        template = _templates.get(key)
        if template is None or template.process.poll() is not None:
            template = _templates[key] = Template(env)
        return template


def serve() -> None:
    """Runs in the template."""
    requests = socket.socket(fileno=int(sys.argv[2]))
    _end_with(int(sys.argv[3]))
    del sys.argv[1:]  # a user's file may parse arguments when it is imported
    gc.disable()  # imports leave little garbage, and collecting it takes a tenth of their time
    with contextlib.suppress(Exception):  # the worker meets the error again, and has a log
        importlib.import_module("attncheck.workers.main")
        if module := os.environ.get(PRELOAD):
            importlib.import_module(module)
    gc.freeze()  # otherwise each worker's full collections walk these modules' objects, and so copy their pages
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, _DESCRIPTORS)[1]:
        if _fork():
            requests.close()
            _watch(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _watch(pipe: int, cell: int, log: int, news: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        if _fork():
            os.setsid()  # so that it can be ended together with whatever it starts
            os.dup2(log, 1)
            os.dup2(log, 2)
            os.write(news, NUMBER.pack(os.getpid()))
            os.close(news)
            importlib.import_module("attncheck.workers.main").main(pipe, cell)
        for descriptor in (pipe, cell, log):
            os.close(descriptor)
        os.write(news, NUMBER.pack(os.waitstatus_to_exitcode(os.wait()[1])))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _fork() -> bool:
    """Returns True in the child."""
    parent = os.getpid()
    if is_child := os.fork() == 0:
        _end_with(parent)
    return is_child


def _end_with(parent: int) -> None:
    """Has the system end this process when its parent ends, even if it hangs or the parent is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)
