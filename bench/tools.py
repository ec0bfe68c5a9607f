"""The contestants: the commands with which each dumps and restores."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from container import content_of, no_more_mounts, running
from measure import Command, measure

OURS, OURS_ZSTD, OURS_PLAIN = "mountsnap", "mountsnap --compress zstd", "mountsnap --compress none"
OURS_FROM_GNU = "mountsnap, CRIU's image"
GZIP, PIGZ, ZSTD, COPY = "tar --gzip", "tar + pigz -1", "tar + zstd -1 -T2", "cp -a"
CRIU, CRIU_OUR_TAR = "CRIU", "CRIU + mountsnap tar"

CRIU_TAR_FLAGS = "--no-unquote", "--no-wildcards"
CRIU_CREATE_FLAGS = "--one-file-system", "--check-links", "--preserve-permissions", "--sparse", "--numeric-owner"


class Check(Enum):
    """How the first restore is compared with the source."""

    EXIT_STATUS = 0
    WHOLE_SECONDS = 1
    EXACT = 2


@dataclass(frozen=True)
class Tool:
    name: str
    dump: Callable[[int, Path], Command]
    """From a container's process id and an empty image directory."""
    restore: Callable[[Path, Path], Command]
    """From the image directory and an empty tmpfs, where a restored container leaves the file `pid`."""
    dumps: int
    restores: int
    check: Check = Check.EXIT_STATUS
    assemble: Callable[[Path], None] | None = None
    """Makes the image out of those beside it, in place of a dump."""

    def times(self, count: int) -> "Tool":
        return replace(self, dumps=count, restores=count)


def tar(name: str, compression: str, dumps: int, restores: int) -> Tool:
    def command(mode: str, image: Path, *rest: str | Path) -> Command:
        return Command(["tar", mode, compression, *CRIU_TAR_FLAGS, "--file", image / "archive", *rest])

    return Tool(
        name,
        lambda pid, image: command("--create", image, *CRIU_CREATE_FLAGS, "--directory", content_of(pid), "."),
        lambda image, into: command("--extract", image, "--directory", into),
        dumps,
        restores,
    )


def peers() -> list[Tool]:
    copy = Tool(
        COPY,
        lambda pid, image: Command(["cp", "-a", f"{content_of(pid)}/.", image]),
        lambda image, into: Command(["cp", "-a", f"{image}/.", into]),
        dumps=2,
        restores=0,
    )
    zstd = tar(ZSTD, "--use-compress-program=zstd -1 -T2", 5, 5)
    return [zstd, tar(PIGZ, "--use-compress-program=pigz -1", 1, 1), copy]


def gnu_gzip() -> Tool:
    return tar(GZIP, "--gzip", 1, 2)


def checkpointer(
    name: str, program: Sequence[str | Path], root: Path, dump_flags: Sequence[str] = (), path: Path | None = None
) -> Tool:
    """mountsnap or CRIU, which take the same flags. `path` goes first in PATH."""
    environment = {**os.environ, "PATH": f"{path}:{os.environ['PATH']}"} if path else None

    def dump(pid: int, image: Path) -> Command:
        return Command([*program, "dump", "-t", str(pid), "-D", image, "--leave-running", *dump_flags], environment)

    def restore(image: Path, into: Path) -> Command:
        return Command([*program, "restore", "-D", image, "--root", root, "-d", "--pidfile", into / "pid"], environment)

    return Tool(name, dump, restore, dumps=5, restores=5, check=Check.EXACT)


def from_gnu_archive(ours: Tool, criu: Tool, root: Path) -> Tool:
    """mountsnap restoring CRIU's image. To compress only once, an empty container's gets what `tar --gzip` wrote."""

    def assemble(image: Path) -> None:
        with running(root, no_more_mounts) as pid:
            measure(criu.dump(pid, image))
        (archive,) = image.glob("tmpfs-*.tar.gz.img")
        archive.unlink()
        archive.hardlink_to(image.with_name(GZIP) / "archive")

    return replace(ours, name=OURS_FROM_GNU, dumps=0, restores=2, check=Check.WHOLE_SECONDS, assemble=assemble)
