"""What each section of the benchmark measures."""

import os
import shutil
import subprocess
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import container
import tools
import workloads
from measure import Command, Failure, measure
from race import Case
from tools import Check, Tool

REAL = "toolchain"
WORKLOADS = [*workloads.KINDS, REAL]
SECTIONS = {
    "workloads": "each workload against tar with gzip, pigz and zstd, and cp",
    "foreign": "restoring the one-member archives that CRIU has GNU tar write",
    "compress": "--compress zstd and none",
    "mounts": "mount layouts against CRIU",
    "growth": "ten times the mounts, bytes and files",
    "memory": "peak memory at 5 GiB and at 1,000,000 files",
    "criu": "a whole criu dump and restore, with GNU tar and with ours",
}
OPEN_FILES = 1024


@dataclass(frozen=True)
class Setup:
    mountsnap: Path
    criu: Path | None
    root: Path
    tar_directory: Path
    """Holds mountsnap under the name `tar`."""
    scale: float
    cache: Path | None
    real_files: Path | None

    def cases(self, sections: Collection[str]) -> Iterator[Case]:
        ours = tools.checkpointer(tools.OURS, [self.mountsnap], self.root)
        if contestants := self._archivers(sections, ours):
            yield from (Case(kind, contestants, fill=partial(self._load, kind)) for kind in WORKLOADS)
        if "mounts" in sections:
            criu = self._criu(tools.CRIU)
            yield Case("tmpfs_1000", [ours, criu.times(1)], partial(container.many_tmpfs, self._scaled(1000)))
            yield Case("binds_10000", [ours, criu.times(1)], partial(container.many_binds, self._scaled(10_000)))
            yield Case("stacked_overmounts", [ours, criu], container.stacked_overmounts)
        if "criu" in sections:
            with_ours = replace(self._criu(tools.CRIU_OUR_TAR, self.tar_directory).times(3), check=Check.EXACT)
            yield Case("criu_heap", [with_ours, self._criu(tools.CRIU).times(1)], fill=partial(self._load, "heap"))
        if "growth" in sections:
            program: list[str | Path] = ["prlimit", f"--nofile={OPEN_FILES}:{OPEN_FILES}", self.mountsnap]
            limited = [tools.checkpointer(tools.OURS, program, self.root).times(3)]
            for factor in 1, 10:
                yield Case(f"tmpfs_x{factor}", limited, partial(container.many_tmpfs, factor * self._scaled(1000)))
                yield Case(f"binds_x{factor}", limited, partial(container.many_binds, factor * self._scaled(5000)))
        for factor in [1, 10] if "growth" in sections else [10] if "memory" in sections else []:
            files = factor * self._scaled(100_000)
            yield Case(f"bytes_x{factor}", [ours.times(2)], fill=partial(self._load_heaps, factor))
            yield Case(f"files_x{factor}", [ours.times(2)], fill=partial(_make_files, files))

    def _archivers(self, sections: Collection[str], ours: Tool) -> Sequence[Tool]:
        chosen = []
        if "workloads" in sections:
            chosen += tools.peers()
        if "workloads" in sections or "foreign" in sections:
            chosen.append(tools.gnu_gzip())
        if "foreign" in sections:
            chosen.append(tools.from_gnu_archive(ours, self._criu(tools.CRIU), self.root))
        if "compress" in sections:
            for name, codec in (tools.OURS_ZSTD, "zstd"), (tools.OURS_PLAIN, "none"):
                chosen.append(tools.checkpointer(name, [self.mountsnap], self.root, ["--compress", codec]).times(2))
        return [ours, *chosen] if chosen else []

    def _criu(self, name: str, path: Path | None = None) -> Tool:
        assert self.criu
        return replace(tools.checkpointer(name, [self.criu], self.root, path=path), check=Check.EXIT_STATUS)

    def _scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def _load(self, kind: str, into: Path) -> None:
        if kind == REAL:
            self._load_real_files(into)
        elif self.cache is None:
            workloads.generate(kind, into, self.scale)
        else:
            kept = self.cache / (kind if self.scale == 1 else f"{kind}-{self.scale:g}")
            if not kept.exists():
                unfinished = kept.with_name(f"{kept.name}.new")
                shutil.rmtree(unfinished, ignore_errors=True)
                unfinished.mkdir(parents=True)
                workloads.generate(kind, unfinished, self.scale)
                unfinished.rename(kept)
            measure(Command(["cp", "-a", f"{kept}/.", into]))

    def _load_real_files(self, into: Path) -> None:
        """A scale below 1 takes that share of each file."""

        def copy_share(source: str, target: str) -> None:
            with open(source, "rb") as file:
                Path(target).write_bytes(file.read(round(os.path.getsize(source) * self.scale)))

        shutil.copytree(self.real_files or _rust_libraries(), into / "lib", symlinks=True, copy_function=copy_share)

    def _load_heaps(self, count: int, into: Path) -> None:
        (into / "0").mkdir()
        self._load("heap", into / "0")
        for n in range(1, count):
            shutil.copytree(into / "0", into / str(n))


def _make_files(count: int, into: Path) -> None:
    """One directory holds them all, which takes the most memory. Every tenth has data."""
    directory = os.open(into, os.O_PATH)
    for n in range(count):
        fd = os.open(f"file-{n:07}", os.O_WRONLY | os.O_CREAT, 0o644, dir_fd=directory)
        if n % 10 == 0:
            os.write(fd, b"%d\n" % n)
        os.close(fd)
    os.close(directory)


def _rust_libraries() -> Path:
    found = subprocess.run(["rustc", "--print", "sysroot"], capture_output=True, text=True)
    if found.returncode:
        raise Failure("rustc cannot find its libraries; name a directory with --real-files")
    return Path(found.stdout.strip(), "lib")
