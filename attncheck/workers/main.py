"""The main loop of a worker process."""

import faulthandler
import os
import resource
import signal
import sys
import traceback
from multiprocessing.connection import Connection

from attncheck.errors import UsageError
from attncheck.workers.executor import Executor
from attncheck.workers.loaded_files import LoadedFiles
from attncheck.workers.messages import Broken, DeviceLost, Done, Refused, Wanted
from attncheck.workers.phase import PhaseCell


def main(pipe_descriptor: int, cell_descriptor: int) -> None:
    pipe, cell = Connection(pipe_descriptor), PhaseCell(cell_descriptor)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected here, and a core takes seconds to write
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)

    def send(message: object) -> None:
        pipe.send(message)
        cell.clear()

    def ask(wanted: Wanted) -> str:
        pipe.send(wanted)
        return pipe.recv()

    # A .pyc is trusted if its source has the same size and second, so it can hide a quick edit.
    sys.dont_write_bytecode = True
    executor = None
    cell.clear()  # tells the supervisor that the imports are done
    while True:
        try:
            setup, request = pipe.recv()
        except EOFError:
            os._exit(0)
        executor = executor or Executor(setup, send, cell.post, LoadedFiles().take, ask)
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
