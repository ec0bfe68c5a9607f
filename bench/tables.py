"""The figures as Markdown tables, judged against the targets."""

from collections.abc import Iterable, Sequence

from cases import OPEN_FILES, WORKLOADS
from results import STAGES, Results
from tools import COPY, CRIU, CRIU_OUR_TAR, GZIP, OURS, OURS_FROM_GNU, OURS_PLAIN, OURS_ZSTD, PIGZ, ZSTD

MIB = 1 << 20
NONE = "-"

# Times as fast as the peer, for dump and for restore.
SPEED_TARGETS: dict[tuple[str, str], tuple[float, float]] = {
    ("tensors", GZIP): (70, 8),
    ("random", GZIP): (40, 10),
    ("heap", GZIP): (20, 7),
    ("text", GZIP): (12, 6),
    ("small", GZIP): (8, 2.5),
    ("sparse", GZIP): (12, 4),
    ("tensors", ZSTD): (1.8, 1.5),
    ("random", ZSTD): (2, 2),
    ("heap", ZSTD): (1.6, 2),
    ("text", ZSTD): (1.3, 1.7),
    ("small", ZSTD): (1.5, 2.8),
    ("sparse", ZSTD): (1.3, 1.5),
    ("tmpfs_1000", CRIU): (30, 12),
    ("binds_10000", CRIU): (30, 12),
    ("stacked_overmounts", CRIU): (5, 5),
}
FOREIGN_SPEED_TARGET = 1.8
MOST_SIZE_OVER_PIGZ = 1.05
MOST_GROWTH = 12
MEMORY_BYTES, MEMORY_BYTES_PER_FILE = 64 * MIB, 300


def figure(value: float) -> str:
    """Three digits, or all those before the point."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Leaves out the rows with no figures, and is empty if all are such."""
    lines = [heading, *(row for row in rows if any(cell != NONE for cell in row[1:]))]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    padded = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in lines)
    return "\n".join(f"| {' | '.join(row)} |" for row in padded) if len(lines) > 2 else ""


class Tables:
    """`blocks` has the text for each marker of the docs."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.targets = 0
        self.misses: list[str] = []
        self.blocks = {
            "machine": results.machine,
            "details": self._details(),
            "speed": self._speed(),
            "size": self._size(),
            "foreign": self._foreign(),
            "compress": self._compress(),
            "mounts": self._against_criu("Layout", ["tmpfs_1000", "binds_10000", "stacked_overmounts"], OURS),
            "criu": self._against_criu("Container", ["criu_heap"], CRIU_OUR_TAR),
            "growth": self._growth(),
            "memory": self._memory(),
        }
        self.blocks["verdict"] = self._verdict()

    def _judge(self, what: str, value: float, target: float, is_ceiling: bool = False) -> str:
        self.targets += 1
        wanted = f"{'at most ' * is_ceiling}{round(target, 2):g}"
        if value <= target if is_ceiling else value >= target:
            return f"{figure(value)} ({wanted})"
        self.misses.append(f"{what}: {figure(value)}, target {wanted}")
        return f"**{figure(value)} ({wanted}) miss**"

    def _seconds(self, case: str, tool: str, stage: str) -> str:
        run = self.results.best(case, tool, stage)
        return figure(run.seconds) if run else NONE

    def _image(self, case: str, tool: str) -> str:
        run = self.results.best(case, tool, "dump")
        return figure(run.image_bytes / MIB) if run and run.image_bytes else NONE

    def _ratio(self, case: str, tool: str, peer: str, stage: str) -> str:
        ours = self.results.best(case, tool, stage)
        theirs = self.results.best(case, peer, "dump" if peer == COPY else stage)
        if not (ours and theirs):
            return NONE
        ratio, what = theirs.seconds / ours.seconds, f"`{case}` {stage} against {peer}"
        if tool == OURS_FROM_GNU:
            return self._judge(f"{what}, from CRIU's image", ratio, FOREIGN_SPEED_TARGET)
        targets = SPEED_TARGETS.get((case, peer))
        return self._judge(what, ratio, targets[STAGES.index(stage)]) if targets else figure(ratio)

    def _speed(self) -> str:
        peers = GZIP, ZSTD, PIGZ, COPY
        tables = (
            table(
                [f"{stage.title()}, times as fast as", *peers],
                ([case, *(self._ratio(case, OURS, peer, stage) for peer in peers)] for case in WORKLOADS),
            )
            for stage in STAGES
        )
        return "\n\n".join(tables).strip()

    def _size(self) -> str:
        def against_pigz(case: str) -> str:
            ours, pigz = (self.results.best(case, tool, "dump") for tool in (OURS, PIGZ))
            if not (ours and pigz):
                return NONE
            ratio = ours.image_bytes / pigz.image_bytes
            return self._judge(f"`{case}` size against {PIGZ}", ratio, MOST_SIZE_OVER_PIGZ, is_ceiling=True)

        tools = OURS, PIGZ, GZIP, ZSTD
        rows = ([case, *(self._image(case, tool) for tool in tools), against_pigz(case)] for case in WORKLOADS)
        return table(["Image, MiB", *tools, "mountsnap / pigz -1"], rows)

    def _foreign(self) -> str:
        rows = (
            [
                case,
                *(self._seconds(case, tool, "restore") for tool in (GZIP, OURS_FROM_GNU)),
                self._ratio(case, OURS_FROM_GNU, GZIP, "restore"),
            ]
            for case in WORKLOADS
            if self.results.best(case, OURS_FROM_GNU, "restore")
        )
        return table(["Restore of one member", f"{GZIP}, s", "mountsnap, s", "Times as fast"], rows)

    def _compress(self) -> str:
        def cell(case: str, tool: str) -> str:
            return " / ".join([*(self._seconds(case, tool, stage) for stage in STAGES), self._image(case, tool)])

        cases = (case for case in WORKLOADS if self.results.best(case, OURS_ZSTD, "dump"))
        rows = ([case, *(cell(case, tool) for tool in (OURS, OURS_ZSTD, OURS_PLAIN))] for case in cases)
        return table(["Dump s / restore s / MiB", "gzip", "zstd", "none"], rows)

    def _against_criu(self, title: str, cases: Sequence[str], tool: str) -> str:
        rows = (
            [
                f"{case} {stage}",
                self._seconds(case, CRIU, stage),
                self._seconds(case, tool, stage),
                self._ratio(case, tool, CRIU, stage),
            ]
            for case in cases
            for stage in STAGES
        )
        return table([title, f"{CRIU}, s", f"{tool}, s", "Times as fast"], rows)

    def _amount(self, case: str) -> str:
        kind = case.partition("_")[0]
        if kind == "bytes":
            return f"{self.results.data_bytes[case] / MIB:,.0f} MiB"
        if kind == "files":
            return f"{self.results.files[case]:,} files"
        return f"{self.results.mounts[case]:,} mounts ({kind}, {OPEN_FILES:,} descriptors)"

    def _growth(self) -> str:
        rows = []
        for kind in "tmpfs", "binds", "bytes", "files":
            for stage in STAGES:
                small, large = (self.results.best(f"{kind}_x{factor}", OURS, stage) for factor in (1, 10))
                if small and large:
                    ratio = large.seconds / small.seconds
                    growth = self._judge(f"growth of {stage} with {kind}", ratio, MOST_GROWTH, is_ceiling=True)
                    title = f"{stage.title()} of {self._amount(large.case)}"
                    rows.append([title, figure(large.seconds), figure(small.seconds), growth])
        return table(["Growth", "Seconds", "Seconds for a tenth", "Ratio"], rows)

    def _memory(self) -> str:
        def cell(case: str, stage: str) -> str:
            allowed = (MEMORY_BYTES + MEMORY_BYTES_PER_FILE * self.results.files[case]) // MIB
            peak = self.results.peak_bytes(case, OURS, stage) / MIB
            return self._judge(f"MiB of memory for {stage} of {self._amount(case)}", peak, allowed, is_ceiling=True)

        cases = (case for case in ("bytes_x10", "files_x10") if self.results.best(case, OURS, "restore"))
        rows = ([self._amount(case), *(cell(case, stage) for stage in STAGES)] for case in cases)
        return table(["Peak memory, MiB", "Dump", "Restore"], rows)

    def _details(self) -> str:
        def cells(case: str, tool: str, stage: str) -> list[str]:
            if not (run := self.results.best(case, tool, stage)):
                return [NONE] * 4
            runs, peak = self.results.all_of(case, tool, stage), self.results.peak_bytes(case, tool, stage)
            return [figure(run.seconds), figure(run.cpu_seconds), f"{peak / MIB:.0f}", str(len(runs))]

        rows = (
            [f"{case}: {tool}", *cells(case, tool, "dump"), *cells(case, tool, "restore")]
            for case, tool in dict.fromkeys((run.case, run.tool) for run in self.results.runs)
        )
        usage = "CPU s", "Peak MiB", "Runs"
        return table(["Case", "Dump s", *usage, "Restore s", *usage], rows)

    def _verdict(self) -> str:
        failures = [f"`{case}` failed: {why}" for case, why in self.results.failures.items()]
        summary = f"{self.targets - len(self.misses)} of {self.targets} targets hold."
        return "\n".join([summary, "", *(f"- {line}" for line in self.misses + failures)]).strip()
