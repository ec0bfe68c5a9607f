"""The Linux calls that Python's standard library lacks, and process helpers."""

import ctypes
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

NEWNS, NEWIPC, NEWPID = 0x20000, 0x8000000, 0x20000000
BIND, REC, PRIVATE = 1 << 12, 1 << 14, 1 << 18
UNLIMITED_TMPFS = "size=100%,nr_inodes=0,mode=755"

_DETACH = 2
_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, what: str) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), what)


def mount(source: str | Path, target: str | Path, fstype: str = "", flags: int = 0, options: str = "") -> None:
    names = os.fsencode(source), os.fsencode(target), fstype.encode()
    _check(_libc.mount(*names, ctypes.c_ulong(flags), options.encode() or None), f"mount on {target}")


def umount(target: str | Path) -> None:
    _check(_libc.umount2(os.fsencode(target), _DETACH), f"umount {target}")


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags), "unshare")


def pivot_root(new_root: Path) -> None:
    os.chdir(new_root)
    _check(_libc.pivot_root(b".", b"."), "pivot_root")
    umount(".")
    os.chdir("/")


@contextmanager
def fresh_tmpfs(path: Path) -> Iterator[Path]:
    path.mkdir()
    mount("tmpfs", path, "tmpfs", options=UNLIMITED_TMPFS)
    try:
        yield path
    finally:
        umount(path)
        path.rmdir()


def fork(work: Callable[[], int]) -> int:
    """Start a child that exits with the result of `work`, and return its id."""
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    status = 1
    try:
        status = work()
    except Exception:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)


def isolated(work: Callable[[], int]) -> int:
    """Run `work` as init of new pid and mount namespaces, so that no process or mount of it outlives it."""

    def init() -> int:
        _check(_libc.prctl(_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0), "prctl")
        unshare(NEWNS)
        mount("none", "/", flags=REC | PRIVATE)
        mount("proc", "/proc", "proc")
        return work()

    unshare(NEWPID)
    return os.waitstatus_to_exitcode(os.waitpid(fork(init), 0)[1])


def processes() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


@contextmanager
def ending_new_processes() -> Iterator[None]:
    """Kill and reap the processes that were started meanwhile. Only for use under `isolated`."""
    assert os.getpid() == 1
    before = processes()
    try:
        yield
    finally:
        while started := processes() - before:
            for pid in started:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            with suppress(ChildProcessError):
                os.wait()
