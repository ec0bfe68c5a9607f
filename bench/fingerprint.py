"""What a container holds, as the kernel shows it, boiled down for comparison within one run."""

import errno
import os
import stat
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from container import content_of
from measure import Failure

PIECE = 256 << 10


@dataclass
class Fingerprint:
    mounts: list[tuple[str, ...]]
    files: int = 0
    data_bytes: int = 0
    content: int = 0
    """Names, types, modes, owners, sizes, data, holes and mtimes in seconds."""
    nanoseconds: int = 0

    @staticmethod
    def of(pid: int) -> "Fingerprint":
        lines = map(str.split, Path(f"/proc/{pid}/mountinfo").read_text().splitlines())
        found = Fingerprint(sorted(tuple(fields[3:]) for fields in lines))
        found._add_directory(str(content_of(pid)), "")
        return found

    @property
    def footprint(self) -> int:
        """About how much memory the files take."""
        return self.data_bytes + 2048 * self.files

    def expect(self, restored: "Fingerprint", whole_seconds: bool) -> None:
        for name in "mounts", "files", "data_bytes", "content", *([] if whole_seconds else ["nanoseconds"]):
            if getattr(self, name) != getattr(restored, name):
                raise Failure(f"the restored container differs in its {name}")

    def _add_directory(self, top: str, path: str) -> None:
        directory = os.open(top + path, os.O_RDONLY | os.O_DIRECTORY)
        with os.scandir(directory) as entries:
            for entry in entries:
                info, data = entry.stat(follow_symlinks=False), 0
                if stat.S_ISDIR(info.st_mode):
                    self._add_directory(top, f"{path}/{entry.name}")
                elif stat.S_ISLNK(info.st_mode):
                    data = hash(os.readlink(entry.name, dir_fd=directory))
                elif info.st_size:
                    data = self._read(os.open(entry.name, os.O_RDONLY, dir_fd=directory), info)
                seconds, nanoseconds = divmod(info.st_mtime_ns, 10**9)
                self.files += not stat.S_ISDIR(info.st_mode)
                self.content += hash((path, entry.name, info.st_mode, info.st_uid, info.st_gid, seconds, data))
                self.nanoseconds += hash((path, entry.name, nanoseconds))
        os.close(directory)

    def _read(self, fd: int, info: os.stat_result) -> int:
        extents = tuple(_extents(fd)) if info.st_blocks * 512 < info.st_size else ((0, info.st_size),)
        checksum = 0
        for start, end in extents:
            self.data_bytes += end - start
            for offset in range(start, end, PIECE):
                checksum = zlib.crc32(os.pread(fd, min(PIECE, end - offset), offset), checksum)
        os.close(fd)
        return hash((info.st_size, extents, checksum))


def _extents(fd: int) -> Iterator[tuple[int, int]]:
    end = 0
    try:
        while True:
            start = os.lseek(fd, end, os.SEEK_DATA)
            end = os.lseek(fd, start, os.SEEK_HOLE)
            yield start, end
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
