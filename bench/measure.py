"""Timing one command."""

import os
import select
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from linux import processes

TIME_LIMIT_SECONDS = 600


class Failure(Exception):
    """A case could not be measured, or what was restored is wrong."""


@dataclass(frozen=True)
class Command:
    words: Sequence[str | Path]
    environment: Mapping[str, str] | None = None


@dataclass(frozen=True)
class Usage:
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def measure(command: Command, watch_memory: bool = False) -> Usage:
    """Run `command`. Every process that appears meanwhile counts as its own: the pid namespace is ours."""
    words = [str(word) for word in command.words]
    others = processes()
    with tempfile.TemporaryFile() as log:
        streams = [(os.POSIX_SPAWN_DUP2, log.fileno(), stream) for stream in (1, 2)]
        started = time.perf_counter()
        pid = os.posix_spawnp(words[0], words, command.environment or os.environ, file_actions=streams)
        peak = _wait(pid, others if watch_memory else None)
        seconds = time.perf_counter() - started
        _, status, used = os.wait4(pid, 0)
        if status:
            log.seek(0)
            said = log.read()[-2000:].decode(errors="replace")
            raise Failure(f"{' '.join(words)} exited with {os.waitstatus_to_exitcode(status)}:\n{said}")
    left_running = sum(map(_cpu_seconds, processes() - others))
    return Usage(seconds, used.ru_utime + used.ru_stime + left_running, peak)


def _wait(pid: int, others: set[int] | None) -> int:
    """Wait for `pid` to exit. Given `others`, return the peak memory of all processes but those."""
    # ru_maxrss will not do: it is the largest process and not the sum, and it starts from the harness's own size.
    started, peak, pidfd = time.perf_counter(), 0, os.pidfd_open(pid)
    try:
        while (elapsed := time.perf_counter() - started) < TIME_LIMIT_SECONDS:
            pause = float(TIME_LIMIT_SECONDS)
            if others is not None:
                peak = max(peak, _peak_bytes(processes() - others))
                pause = min(0.05, 0.001 + elapsed / 20)
            if select.select([pidfd], [], [], pause)[0]:
                return peak
        raise Failure(f"no result after {TIME_LIMIT_SECONDS} s")
    finally:
        os.close(pidfd)


def _peak_bytes(pids: Iterable[int]) -> int:
    lines = (line for pid in pids for line in _read(pid, "status").splitlines())
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(b"VmHWM:"))


def _cpu_seconds(pid: int) -> float:
    own_and_childrens_ticks = _read(pid, "stat").rpartition(b")")[2].split()[11:15]
    return sum(map(int, own_and_childrens_ticks)) / os.sysconf("SC_CLK_TCK")


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return b""


def warm_memory(size: int) -> None:
    """Touch and free `size` bytes, which the kernel then hands out first.

    A virtual machine's first touch of a page is slow, and its host may take a free page back within seconds.
    """
    piece = bytes(1 << 20)
    with open(os.memfd_create("warm"), "wb", buffering=0) as file:
        for _ in range(size // len(piece)):
            file.write(piece)
