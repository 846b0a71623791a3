"""The main loop of a worker process."""

import ctypes
import faulthandler
import os
import resource
import signal
import sys
import traceback
from multiprocessing.connection import Connection

from attncheck.errors import UsageError
from attncheck.workers.loaded_files import LoadedFiles
from attncheck.workers.messages import Broken, DeviceLost, Done, Refused
from attncheck.workers.phase import PhaseCell

_PR_SET_PDEATHSIG = 1


def main() -> None:
    pipe, cell, parent = Connection(int(sys.argv[2])), PhaseCell(int(sys.argv[3])), int(sys.argv[4])
    del sys.argv[1:]  # a user's file may parse arguments when it is imported
    _end_with(parent)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected here, and a core takes seconds to write
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)

    from attncheck.workers.executor import Executor

    def send(message: object) -> None:
        pipe.send(message)
        cell.clear()

    # A .pyc is trusted if its source has the same size and second, so it can hide a quick edit.
    sys.dont_write_bytecode = True
    executor = None
    cell.clear()  # tells the supervisor that the imports are done
    while True:
        try:
            setup, request = pipe.recv()
        except EOFError:
            os._exit(0)
        executor = executor or Executor(setup, send, cell.post, LoadedFiles().take)
        executor.setup = setup or executor.setup  # it is sent only when it has changed
        try:
            send(Done(request.answer(executor), retire=executor.tainted))
        except UsageError as error:
            send(Refused(str(error)))
        except DeviceLost as error:
            pipe.send(Broken(str(error), device=True))
        except Exception as error:
            traceback.print_exc()
            pipe.send(Broken(f"{type(error).__name__}: {error}", device=False))


def _end_with(parent: int) -> None:
    """Has the system end this worker when its parent ends, even if the worker hangs or the parent is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)
