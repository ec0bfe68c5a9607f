"""A container to dump: one sleeping process with a root, /proc, a tmpfs at /m, and the mounts of a layout."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import linux
from measure import Failure

Layout = Callable[[], None]
"""Makes mounts below /m, from inside the container."""


def make_root(root: Path) -> None:
    for name in "bin", "m", "proc", "tmp":
        (root / name).mkdir(parents=True)
    sleep = shutil.which("sleep") or "/bin/sleep"
    shutil.copy(sleep, root / "bin/sleep")
    for library in re.findall(r"/(\S+)", subprocess.run(["ldd", sleep], capture_output=True, text=True).stdout):
        (root / library).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(f"/{library}", root / library)
    linux.mount(root, root, flags=linux.BIND)


def content_of(pid: int) -> Path:
    return Path(f"/proc/{pid}/root/m")


@contextmanager
def running(root: Path, layout: Layout) -> Iterator[int]:
    """Start a container, and yield its process id."""

    def init() -> int:
        os.setsid()
        linux.unshare(linux.NEWNS | linux.NEWIPC)
        linux.mount("proc", root / "proc", "proc")
        linux.pivot_root(root)
        linux.mount("tmpfs", "/m", "tmpfs", options=linux.UNLIMITED_TMPFS)
        layout()
        os.closerange(0, 3)
        os.execve("/bin/sleep", ["sleep", "86400"], {})

    def launch() -> int:
        linux.unshare(linux.NEWPID)
        linux.fork(init)
        return 0

    with linux.ending_new_processes():
        before = linux.processes()
        os.waitpid(linux.fork(launch), 0)
        (pid,) = linux.processes() - before
        while "(sleep) S" not in (stat := Path(f"/proc/{pid}/stat").read_text()):
            if ") Z" in stat:
                raise Failure("the container did not start")
            time.sleep(0.005)
        yield pid


def _tmpfs(path: str) -> None:
    os.makedirs(path, exist_ok=True)
    linux.mount("tmpfs", path, "tmpfs")
    Path(path, "born-at").write_bytes(path.encode() + os.urandom(8))


def no_more_mounts() -> None:
    pass


def many_tmpfs(count: int) -> None:
    for n in range(count):
        _tmpfs(f"/m/{n}")


def many_binds(count: int) -> None:
    _tmpfs("/m/source")
    for n in range(count):
        os.mkdir(f"/m/source/{n}")
        os.mkdir(f"/m/{n}")
        linux.mount(f"/m/source/{n}", f"/m/{n}", flags=linux.BIND)


def stacked_overmounts() -> None:
    for _ in range(4):
        _tmpfs("/m/stack")
        _tmpfs("/m/stack/child")
