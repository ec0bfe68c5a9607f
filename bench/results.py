"""The raw figures of a run, and their JSON file."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

STAGES = "dump", "restore"


@dataclass(frozen=True)
class Run:
    case: str
    tool: str
    stage: str
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    """0 unless memory was watched."""
    image_bytes: int


@dataclass
class Results:
    machine: str
    runs: list[Run] = field(default_factory=list)
    files: dict[str, int] = field(default_factory=dict)
    data_bytes: dict[str, int] = field(default_factory=dict)
    mounts: dict[str, int] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def load(path: Path) -> "Results":
        fields = json.loads(path.read_text())
        return Results(**fields | {"runs": [Run(**run) for run in fields["runs"]]})

    def save(self, path: Path) -> None:
        unfinished = path.with_name(f"{path.name}.new")
        unfinished.write_text(json.dumps(asdict(self), indent=1) + "\n")
        unfinished.replace(path)

    def forget(self, case: str) -> None:
        self.runs = [run for run in self.runs if run.case != case]
        self.failures.pop(case, None)

    def all_of(self, case: str, tool: str, stage: str) -> list[Run]:
        """A case that failed has no figures."""
        runs = [run for run in self.runs if (run.case, run.tool, run.stage) == (case, tool, stage)]
        return [] if case in self.failures else runs

    def best(self, case: str, tool: str, stage: str) -> Run | None:
        return min(self.all_of(case, tool, stage), key=lambda run: run.seconds, default=None)

    def peak_bytes(self, case: str, tool: str, stage: str) -> int:
        return max((run.peak_bytes for run in self.all_of(case, tool, stage)), default=0)
