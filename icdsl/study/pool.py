"""The default executor: processes on this machine, any of which may die without harm to the rest.

`multiprocessing` would either fork, which is unsafe beside threads, or run the caller's script again in each worker;
and its executor is broken for good by one death. loky hangs as it kills its workers where there is neither psutil nor
`pgrep`, as in a slim container. These workers are fresh interpreters that read calls from a pipe.
"""

import gc
import itertools
import json
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from icdsl.base.collecting import collect_rarely

_START = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {__name__} as pool; pool.work(sys.argv[2])"
#: How often a worker looks whether the process that started it still lives.
_WATCH_SECONDS = 0.2


class WorkerLost(Exception):
    """The process ended in the middle of a call."""


def usable_cores() -> int:
    """Those that this process may run on, or its container's quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


class Pool(Executor):
    """A worker starts when a call finds none idle. `shutdown` ends them all at once, busy or not."""

    def __init__(self, size: int) -> None:
        self._threads = ThreadPoolExecutor(size, "icdsl-worker")
        self._lock = threading.Lock()
        self._running: set[subprocess.Popen[bytes]] = set()
        self._idle: list[subprocess.Popen[bytes]] = []
        self._closed = False

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Future[Any]":
        return self._threads.submit(self._call, (fn, args, kwargs))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._closed = True
            for worker in self._running:
                _kill(worker)
        self._threads.shutdown(cancel_futures=True)
        for worker in list(self._running):
            self._reap(worker)

    def _call(self, call: object) -> Any:
        with self._lock:
            if self._closed:
                raise WorkerLost("the pool was shut down")
            worker = self._idle.pop() if self._idle else _start()
            self._running.add(worker)
        try:
            _send(call, cast(IO[bytes], worker.stdin))
            failed, value = pickle.load(cast(IO[bytes], worker.stdout))
        except (OSError, EOFError, pickle.UnpicklingError):
            status = self._reap(worker)
            cause = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
            raise WorkerLost(f"the process ended with {cause}") from None
        self._idle.append(worker)
        if failed:
            raise value
        return value

    def _reap(self, worker: "subprocess.Popen[bytes]") -> int:
        with self._lock:
            self._running.discard(worker)
            _kill(worker)
        for pipe in filter(None, (worker.stdin, worker.stdout)):
            with suppress(OSError):
                pipe.close()
        return worker.wait()


def work(parent: str) -> None:
    """A worker's life."""
    threading.Thread(target=_watch, args=(int(parent),), daemon=True).start()
    collect_rarely()
    # A solver may print, and must not do so among the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        for calls in itertools.count():
            function, arguments, keywords = pickle.load(sys.stdin.buffer)
            try:
                reply = False, function(*arguments, **keywords)
            except Exception as error:
                reply = True, error
            _send(reply, replies)
            # A point leaves its graphs behind in cycles. What the first one imported is not searched again.
            gc.collect()
            if calls == 0:
                gc.freeze()
    _end()


def _start() -> "subprocess.Popen[bytes]":
    """In a session of its own, so that Ctrl-C reaches only the parent, and a kill reaches a solver that it runs."""
    path = json.dumps([os.fsdecode(entry) for entry in sys.path])
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _START, path, str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={"OPENBLAS_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1", **os.environ},
        start_new_session=True,
    )


def _send(value: object, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(value))
    pipe.flush()


def _kill(worker: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError):
        if hasattr(os, "killpg"):
            os.killpg(worker.pid, signal.SIGKILL)
        else:
            worker.kill()


def _watch(parent: int) -> None:
    while os.name != "posix" or os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    _end()


def _end() -> None:
    if hasattr(os, "killpg") and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(0)
