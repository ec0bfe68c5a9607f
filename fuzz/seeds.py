#!/usr/bin/env python3
"""Writes a small first corpus for each target.

The images are those among the tests, and the directories that are given as arguments.
"""

import gzip
import io
import os
import random
import struct
import subprocess
import sys
import tarfile
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

TEXT = b"a mount, a bind of a mount, and a slave of a bind of a mount\n" * 4


def mountinfo() -> Iterator[bytes]:
    yield Path("/proc/self/mountinfo").read_bytes()
    yield (
        b"1 0 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
        b"2 1 0:3 /a\\040b//deleted /m ro,idmapped shared:2 master:3 - tmpfs  ro,sync,mpol=bind:0,2\n"
        b'3 2 0:4 / /m rw unbindable - overlay o rw,context="u:r:t:s0:c1,c2",lowerdir=/a\\134:b:/c\n'
    )


def image(directory: Path) -> bytes:
    """Each file is its name, a newline and its content; a marker parts them. Archives are left empty."""
    files = sorted(path for path in directory.iterdir() if path.suffix != ".txt")
    return b"\n--\n".join(
        os.fsencode(path.name) + b"\n" + (b"" if ".tar" in path.suffixes else path.read_bytes()) for path in files
    )


def gnu_tar() -> Iterator[bytes]:
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        (top / "file").write_bytes(TEXT)
        (top / "link").hardlink_to(top / "file")
        (top / ("n" * 120)).symlink_to("t" * 120)
        os.mkfifo(top / "fifo")
        with (top / "sparse").open("wb") as sparse:
            for index in range(1, 7):
                sparse.seek(index << 16)
                sparse.write(b"x")
        formats = [["--format=gnu"], *(["--format=pax", f"--sparse-version={v}"] for v in ("0.0", "0.1", "1.0"))]
        for flags in formats:
            for members in (["file", "link", "fifo"], ["n" * 120], ["sparse"]):
                command = ["tar", "-cSb1", "--hole-detection=raw", *flags, "-C", name, *members]
                yield subprocess.check_output(command)


def pax_records() -> Iterator[bytes]:
    acl = "user::rwx,user:7:r--,group::r-x,group:staff:rw-:8,mask::rwx,other::---"
    for kind, records in [
        (tarfile.DIRTYPE, {"SCHILY.acl.access": acl, "SCHILY.acl.default": acl, "mtime": "-1.25"}),
        (tarfile.REGTYPE, {"SCHILY.xattr.user.a%3Db": "c", "SCHILY.fflags": "schg,sappnd", "size": "0"}),
        (tarfile.CHRTYPE, {"uid": "4000000000", "gid": "7", "path": "./a//b", "SCHILY.devmajor": "1"}),
    ]:
        stream, member = io.BytesIO(), tarfile.TarInfo("name")
        member.type, member.pax_headers = kind, records
        with tarfile.open(fileobj=stream, mode="w", pax_headers={"comment": "global"}) as archive:
            archive.addfile(member)
        yield stream.getvalue()[:3584]


def gzip_inputs() -> Iterator[bytes]:
    def part(kind: int, body: bytes) -> bytes:
        return struct.pack("<BH", kind, len(body)) + body

    deflated = zlib.compress(TEXT)[2:-4]
    framed = b"\x1f\x8b\x08\x04\0\0\0\0\0\x03\x08\0MS\x04\0" + struct.pack("<I", 28 + len(deflated))
    framed += deflated + struct.pack("<II", zlib.crc32(TEXT), len(TEXT))
    raw_zstd = b"\x28\xb5\x2f\xfd\x20\x05\x29\0\0hello"
    yield b"\0" + part(1, deflated) + part(3, TEXT) + part(0, framed) + part(0, gzip.compress(TEXT))
    yield b"\1" + part(2, raw_zstd) + part(0, raw_zstd)
    yield from (bytes([choice]) + TEXT for choice in (2, 3, 4))


def write(target: str, seeds: Iterable[bytes]) -> None:
    corpus = Path(__file__).parent / "corpus" / target
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds):
        (corpus / f"seed-{index}").write_bytes(seed)


if __name__ == "__main__":
    write("mountinfo", mountinfo())
    tests = Path(__file__).parent / "../crates/cli/tests"
    fixtures = [path.parent for name in ("inventory.img", "mountsnap.json") for path in sorted(tests.rglob(name))]
    images = [image(path) for path in (*fixtures, *map(Path, sys.argv[1:]))]
    write("image", (files + more for files in images for more in (b"", b"\n--\npacked\n\1\1")))
    write("tar", [*gnu_tar(), *pax_records()])
    write("gzip", gzip_inputs())
    write("plan", (random.Random(seed).randbytes(600) for seed in range(64)))
