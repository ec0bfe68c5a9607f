"""Running tools in turn on one container, and checking what they restore."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from shutil import rmtree

import container
import linux
from fingerprint import Fingerprint
from measure import Failure, Usage, measure, warm_memory
from results import Results, Run
from tools import Check, Tool

REPEAT_SECONDS = 25
"""No further round of a case's dumps, or of its restores, begins once the repeats have taken this long."""
MOST_WARM_IMAGE_BYTES = 2 << 30


@dataclass(frozen=True)
class Case:
    name: str
    tools: Sequence[Tool]
    layout: container.Layout = container.no_more_mounts
    fill: Callable[[Path], None] | None = None


@dataclass
class Track:
    """Where the races are run, and what they have shown."""

    scratch: Path
    root: Path
    max_rounds: int
    results: Results
    results_file: Path

    def race(self, case: Case) -> None:
        """A failure is recorded, so that the other cases still run."""
        self.results.forget(case.name)
        try:
            with linux.fresh_tmpfs(self.scratch / "images") as images:
                self._restore_all(case, images, self._dump_all(case, images))
        except (Failure, OSError) as failure:
            self.results.failures[case.name] = str(failure)
        self.results.save(self.results_file)

    def _dump_all(self, case: Case, images: Path) -> Fingerprint:
        with container.running(self.root, case.layout) as pid:
            if case.fill:
                case.fill(container.content_of(pid))
            source = Fingerprint.of(pid)
            self.results.files[case.name] = source.files
            self.results.data_bytes[case.name] = source.data_bytes
            self.results.mounts[case.name] = len(source.mounts)
            for tool, is_first in self._turns(case.tools, lambda tool: tool.dumps):
                image = images / tool.name
                if is_first:
                    warm_memory(min(source.footprint, MOST_WARM_IMAGE_BYTES))
                else:
                    rmtree(image)
                image.mkdir()
                usage = measure(tool.dump(pid, image), watch_memory=is_first)
                image_bytes = sum(file.lstat().st_size for file in image.iterdir()) if tool.restores else 0
                self._record(case, tool, "dump", usage, image_bytes)
        return source

    def _restore_all(self, case: Case, images: Path, source: Fingerprint) -> None:
        for tool, is_first in self._turns(case.tools, lambda tool: tool.restores):
            image = images / tool.name
            if is_first and tool.assemble:
                image.mkdir()
                tool.assemble(image)
            if is_first:
                warm_memory(source.footprint)
            with linux.fresh_tmpfs(self.scratch / "destination") as into, linux.ending_new_processes():
                usage = measure(tool.restore(image, into), watch_memory=is_first)
                if is_first and tool.check != Check.EXIT_STATUS:
                    restored = Fingerprint.of(int((into / "pid").read_text()))
                    source.expect(restored, whole_seconds=tool.check == Check.WHOLE_SECONDS)
                self._record(case, tool, "restore", usage, 0)

    def _turns(self, tools: Sequence[Tool], count: Callable[[Tool], int]) -> Iterator[tuple[Tool, bool]]:
        """Each tool's turns, interleaved, and whether a turn is the tool's first."""
        yield from ((tool, True) for tool in tools if count(tool))
        deadline = time.monotonic() + REPEAT_SECONDS
        for done in range(1, self.max_rounds):
            if time.monotonic() < deadline:
                yield from ((tool, False) for tool in tools if done < count(tool))

    def _record(self, case: Case, tool: Tool, stage: str, usage: Usage, image_bytes: int) -> None:
        run = Run(case.name, tool.name, stage, usage.seconds, usage.cpu_seconds, usage.peak_bytes, image_bytes)
        self.results.runs.append(run)
        self.results.save(self.results_file)
