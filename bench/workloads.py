"""The made-up workloads.

The same kind and scale always give the same file contents. No block
of data is reused, so a compressor finds only the redundancy that the imitated
data has too (skewed bytes, recurring words and field names), whatever the size
of its window.
"""

import itertools
import math
import struct
import sys
from array import array
from collections.abc import Callable
from pathlib import Path
from random import Random
from statistics import NormalDist
from typing import Generic, TypeVar

KIB, MIB = 1 << 10, 1 << 20
PAGE = 4 * KIB

T = TypeVar("T")


def skewed_bytes(rng: Random, count: int, table: bytes) -> bytes:
    """Return `count` independent draws from the 256-entry `table`."""
    return rng.randbytes(count).translate(table)


def write_file(path: Path, size: int, make_block: Callable[[], bytes | bytearray]) -> None:
    """Write exactly `size` bytes, taken from successive calls of `make_block`."""
    with open(path, "wb") as out:
        while size > 0:
            size -= out.write(make_block()[:size])


def xor(a: bytes, b: bytes) -> bytes:
    number = int.from_bytes(a, "little") ^ int.from_bytes(b, "little")
    return number.to_bytes(len(a), "little")


class NormalFloats:
    """Little-endian bf16 (width 2) or fp32 (width 4) values, about N(0, sigma).

    One random byte picks one of 256 quantiles, which gives the sign, exponent
    and two leading mantissa bits; the remaining mantissa bits are uniform.
    """

    def __init__(self, rng: Random, width: int, sigma: float) -> None:
        self.rng, self.width = rng, width
        normal = NormalDist(0, sigma)
        values = [struct.pack("<f", normal.inv_cdf((i + 0.5) / 256)) for i in range(256)]
        self.top = bytes(value[3] for value in values)
        self.second = bytes(value[2] & 0xE0 for value in values)
        self.low_bits = bytes(i & 0x1F for i in range(256))

    def block(self, size: int = MIB) -> bytearray:
        rng, width = self.rng, self.width
        count = size // width
        quantiles = rng.randbytes(count)
        data = bytearray(size)
        data[width - 1 :: width] = quantiles.translate(self.top)
        data[width - 2 :: width] = xor(quantiles.translate(self.second), skewed_bytes(rng, count, self.low_bits))
        for offset in range(width - 2):
            data[offset::width] = rng.randbytes(count)
        return data


class Zipf(Generic[T]):
    """Fast draws from `items`, the earlier ones being more frequent."""

    def __init__(self, rng: Random, items: list[T]) -> None:
        weights = itertools.accumulate(1 / rank for rank in range(1, len(items) + 1))
        self.rng = rng
        self.table = rng.choices(items, cum_weights=list(weights), k=1 << 16)

    def draw(self, count: int) -> list[T]:
        table = self.table
        return [table[i] for i in numbers(self.rng, count)]


def numbers(rng: Random, count: int, code: str = "H") -> "array[int]":
    """Return `count` uniform unsigned integers of the array type `code`."""
    values = array(code, rng.randbytes(count * array(code).itemsize))
    if sys.byteorder == "big":
        values.byteswap()
    return values


def words(rng: Random, count: int) -> list[str]:
    syllables = [c + v for c in "bcdfghklmnprstvw" for v in ("a", "e", "i", "o", "u", "er", "in")]
    return ["".join(rng.choices(syllables, k=rng.randint(1, 4))) for _ in range(count)]


class Records:
    """64-byte structs: id, two pointers, a length, flags, a hash, a tag, padding."""

    SIZE = 64

    def __init__(self, rng: Random) -> None:
        self.rng = rng
        self.next_id = 0
        self.aligned = bytes(i & 0xF0 for i in range(256))
        self.small = bytes(int(-4 * math.log((i + 0.5) / 256)) for i in range(256))
        self.template = struct.pack("<QQQ24x8s8x", 0, 0x7F3A_4000_0000, 0x55D0_C000_0000, b"request")

    def block(self, size: int) -> bytearray:
        rng, step = self.rng, self.SIZE
        count = size // step
        data = bytearray(self.template * count)
        ids = struct.pack(f"<{count}I", *range(self.next_id, self.next_id + count))
        self.next_id = (self.next_id + count) % (1 << 31)
        for offset in range(4):
            data[offset::step] = ids[offset::4]
        for offset in (8, 16):
            data[offset::step] = skewed_bytes(rng, count, self.aligned)
        for offset in (10, 24, 28):
            data[offset::step] = skewed_bytes(rng, count, self.small)
        for offset in (9, 17, 32, 33, 34, 35):
            data[offset::step] = rng.randbytes(count)
        return data


def make_tensors(rng: Random, root: Path, scale: float) -> None:
    """512 MiB of normally distributed floats: three bf16 files and one fp32"""
    for index, (name, width) in enumerate([("bf16", 2)] * 3 + [("fp32", 4)]):
        floats = NormalFloats(rng, width, sigma=0.02)
        write_file(root / f"shard-{index}.{name}", int(128 * MIB * scale), floats.block)


def make_random(rng: Random, root: Path, scale: float) -> None:
    """one incompressible file of 512 MiB"""
    write_file(root / "random.bin", int(512 * MIB * scale), lambda: rng.randbytes(MIB))


def make_heap(rng: Random, root: Path, scale: float) -> None:
    """two segments, 512 MiB in all: 40% written zero pages, 40% records, 20% noise"""
    records = Records(rng)
    sources: list[Callable[[int], bytes | bytearray]] = [bytes, bytes, records.block, records.block, rng.randbytes]

    def run_of_pages() -> bytes | bytearray:
        return rng.choice(sources)(PAGE << rng.randrange(8))

    for index, size in enumerate((384 * MIB, 128 * MIB)):
        write_file(root / f"segment-{index}", int(size * scale), run_of_pages)


def make_text(rng: Random, root: Path, scale: float) -> None:
    """256 MiB of JSON log lines in eight files"""
    vocabulary = Zipf(rng, words(rng, 4000))
    levels = Zipf(rng, ["info", "debug", "warn", "error"])
    statuses = Zipf(rng, [200, 204, 304, 404, 500])
    paths = Zipf(rng, ["/api/v1/" + "/".join(vocabulary.draw(2)) for _ in range(300)])
    messages = Zipf(rng, [" ".join(vocabulary.draw(rng.randint(3, 9))) for _ in range(2000)])
    line = '{"ts":%d,"level":"%s","request":"%016x","path":"%s","user":"%s","status":%d,"duration_us":%d,"msg":"%s"}\n'
    clock = 1_700_000_000_000_000

    def lines(count: int = 4096) -> bytes:
        nonlocal clock
        times = list(itertools.accumulate(numbers(rng, count), initial=clock))
        clock = times.pop()
        columns = (
            times,
            levels.draw(count),
            numbers(rng, count, "Q"),
            paths.draw(count),
            vocabulary.draw(count),
            statuses.draw(count),
            numbers(rng, count),
            messages.draw(count),
        )
        return "".join([line % row for row in zip(*columns, strict=True)]).encode()

    for index in range(8):
        write_file(root / f"service-{index}.log", int(32 * MIB * scale), lines)


def make_small(rng: Random, root: Path, scale: float) -> None:
    """100,000 source-like files of 0-8 KiB in 2,000 directories"""
    vocabulary = Zipf(rng, words(rng, 4000))
    identifiers = Zipf(rng, ["_".join(vocabulary.draw(rng.randint(1, 3))) for _ in range(20000)])
    shapes = [
        "def %s(self, %s, %s=None):\n",
        "        %s = self.%s.get(%s)\n",
        "        if %s is not None and %s > len(%s):\n",
        "            raise ValueError('invalid %s for %s: ' + str(%s))\n",
        "        for %s, %s in enumerate(self.%s):\n",
        "        return %s(%s, %s)\n\n",
        "    # Update the %s of the %s before calling %s.\n",
        "from %s.%s import %s\n",
    ]
    shape_table = [shapes[i % len(shapes)] for i in range(256)]

    def source(size: int) -> bytes:
        # Like real code, a file keeps coming back to its own few names.
        names = identifiers.draw(64) * 4
        text = ""
        while len(text) < size:
            count = (size - len(text)) // 60 + 1
            template = "".join([shape_table[i] for i in rng.randbytes(count)])
            text += template % tuple([names[i] for i in rng.randbytes(3 * count)])
        return text[:size].encode()

    per_directory = 50
    for index in range(max(1, round(100_000 * scale))):
        package, module = divmod(index // per_directory, 50)
        # The first 50 files of a package sit in it; the rest in its 49 subdirectories.
        directory = root / f"package-{package:02}"
        if module:
            directory /= f"module-{module:02}"
        if index % per_directory == 0:
            directory.mkdir()
        name = f"{vocabulary.draw(1)[0]}_{index % per_directory}.py"
        (directory / name).write_bytes(source(rng.randint(0, 8 * KIB)))


def make_sparse(rng: Random, root: Path, scale: float) -> None:
    """a 64 GiB file holding 64 MiB (half records, half noise) in 1,024 extents"""
    records = Records(rng)
    extents, extent, stride = max(1, round(1024 * scale)), 64 * KIB, 64 * MIB
    with open(root / "sparse.img", "wb") as out:
        for index in range(extents):
            out.seek(index * stride + rng.randrange(0, stride - extent, PAGE))
            out.write(records.block(extent // 2) + rng.randbytes(extent // 2))
        out.truncate(extents * stride)


KINDS = {
    "tensors": make_tensors,
    "random": make_random,
    "heap": make_heap,
    "text": make_text,
    "small": make_small,
    "sparse": make_sparse,
}


def generate(kind: str, root: Path, scale: float) -> None:
    """Fill the empty directory `root`."""
    KINDS[kind](Random(f"{kind}-1"), root, scale)
