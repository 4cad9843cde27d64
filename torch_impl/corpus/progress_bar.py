"""A fork-safe tqdm progress bar."""

import os
import threading

from tqdm import tqdm


class ProgressBar(tqdm):
    """A tqdm bar with a per-process lock.

    tqdm's default lock is shared with forked children, so a child killed while holding it blocks every later bar.
    """

    monitor_interval = 0  # Disables the monitor thread, which could hold the lock during a fork.


def _reset_lock() -> None:
    ProgressBar.set_lock(threading.RLock())


_reset_lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)
