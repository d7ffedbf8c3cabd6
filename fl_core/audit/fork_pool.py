"""A pool of forked processes that check whole rounds."""

# Checking a small update mostly holds the GIL. On two cores, the `long` shape of benchmarks/audit.py takes 20% longer
# on a thread pool (1.66 s against 1.39 s).

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path

from threadpoolctl import threadpool_limits

from fl_core import parallel
from fl_core.audit.verdict import FindingCollector
from ledger.errors import FedLedgerError

RoundCheck = Callable[[], FindingCollector]

_inherited_checks: list[RoundCheck] = []


def can_fork() -> bool:
    """Return whether forking is useful and safe. A lock that another thread holds would deadlock a forked worker."""
    is_safe = threading.active_count() == 1 and not multiprocessing.current_process().daemon
    return sys.platform == "linux" and parallel.WORKER_COUNT > 1 and is_safe and not _has_native_threads()


def _has_native_threads() -> bool:
    """Return whether a library has threads that keep running across a fork, as gRPC does. OpenBLAS stops its own."""
    if _count_threads() > 1:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if not (child_pid := os.fork()):  # only to run the libraries' fork handlers
                os._exit(0)
        # If SIGCHLD is ignored, or the program has a handler for it, the child is reaped without this call.
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(child_pid, signal.SIGKILL)
            os.waitpid(child_pid, 0)
    return _count_threads() > 1


def _count_threads() -> int:
    return len(list(Path("/proc/self/task").iterdir()))


def run_checks_forked(checks: Sequence[RoundCheck]) -> list[FindingCollector]:
    """Run `checks` in forked workers, and return their reports in order. Only the reports are pickled.

    Raises `FedLedgerError` if a worker is killed.
    """
    worker_count = min(parallel.WORKER_COUNT, len(checks))
    pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork"), _initialize_worker, (checks,))
    try:
        # The workers inherit this limit. Idle BLAS threads would spin on the other workers' cores.
        with threadpool_limits(1, "blas"):
            return list(pool.map(_run_check, range(len(checks))))
    except BrokenProcessPool as error:
        raise FedLedgerError(
            "An audit worker process was killed, possibly out of memory. Run the audit again."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _initialize_worker(checks: Sequence[RoundCheck]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parallel.WORKER_COUNT = 1
    _inherited_checks.extend(checks)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_check(index: int) -> FindingCollector:
    return _inherited_checks[index]()
