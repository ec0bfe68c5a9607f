"""Time whole mountsnap commands against their peers, check what is restored, and judge it against the targets."""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import chart
import container
import linux
from cases import SECTIONS, Setup
from race import Track
from results import Results
from tables import Tables

PROJECT = Path(__file__).resolve().parent.parent


def arguments() -> argparse.Namespace:
    sections = "".join(f"\n  {name:10} {meaning}" for name, meaning in SECTIONS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"sections:{sections}\n\nThe exit status is 1 if a case fails. A missed target is only marked.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help="default: all")
    add("--case", action="append", metavar="NAME", help="only this case of those sections, such as heap or tmpfs_1000")
    add("--scale", type=float, default=1, metavar="F", help="size factor; 0.01 is a smoke test (default: 1)")
    add("--rounds", type=int, default=5, metavar="N", help="the most runs of one command (default: 5)")
    add("--mountsnap", default=PROJECT / "target/release/mountsnap", metavar="FILE", help="default: the release build")
    add("--criu", default="criu", metavar="FILE", help="default: criu in PATH")
    add("--workloads", type=Path, metavar="DIR", help="keep the generated workloads in DIR, and reuse them")
    add("--real-files", type=Path, metavar="DIR", help="the toolchain workload (default: Rust's lib directory)")
    add(
        "--results", type=Path, default=PROJECT / "target/bench.json", metavar="FILE", help="default: target/bench.json"
    )
    add("--update", action="store_true", help="keep the results of the cases that are not run again")
    add("--report", action="store_true", help="measure nothing, and report the saved results")
    add("--write-docs", action="store_true", help="rewrite the tables and the chart of docs/performance.md")
    args = parser.parse_args()
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    if not 0 < args.scale <= 100 or args.rounds < 1:
        parser.error("--scale must be above 0 and at most 100, and --rounds at least 1")
    if (args.update or args.report) and not args.results.exists():
        parser.error(f"there are no results in {args.results}")
    args.sections = args.sections or list(SECTIONS)
    return args


def program(name: str | Path, remedy: str) -> Path:
    return Path(shutil.which(name) or sys.exit(f"bench: cannot find {name}; {remedy}")).absolute()


def describe_machine(criu: Path | None, scale: float) -> str:
    def version(name: str | Path) -> str:
        said = subprocess.run([name, "--version"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
        return next(iter(re.findall(r"\d+\.[\d.]+", said)), "")

    model = next(iter(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())), platform.machine())
    peers = [f"{name} {version(name)}" for name in ("tar", "gzip", "pigz", "zstd") if shutil.which(name)]
    peers += [f"CRIU {version(criu)}"] if criu else []
    hardware = f"{len(os.sched_getaffinity(0))} CPUs ({model}), Linux {platform.release().partition('-')[0]}"
    return f"Measured on {hardware}, with {', '.join(peers)}{f', at scale {scale:g}' * (scale != 1)}."


def run_cases(args: argparse.Namespace, setup: Setup, scratch: Path) -> int:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    # CRIU would have to dump an inherited descriptor.
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    linux.mount("scratch", scratch, "tmpfs", options=linux.UNLIMITED_TMPFS)
    container.make_root(setup.root)
    setup.tar_directory.mkdir()
    (setup.tar_directory / "tar").symlink_to(setup.mountsnap)
    cases = {case.name: case for case in setup.cases(args.sections)}
    if unknown := set(args.case or []) - set(cases):
        print(f"bench: no such case: {', '.join(sorted(unknown))}; there are {', '.join(cases)}", file=sys.stderr)
        return 2
    results = Results.load(args.results) if args.update else Results(describe_machine(setup.criu, args.scale))
    track, started = Track(scratch, setup.root, args.rounds, results, args.results), time.monotonic()
    for name in args.case or cases:
        print(f"[{time.monotonic() - started:4.0f} s] {name}", file=sys.stderr)
        track.race(cases[name])
        if name in results.failures:
            print(f"bench: {name} failed: {results.failures[name]}", file=sys.stderr)
    print(f"[{time.monotonic() - started:4.0f} s] saved in {args.results}", file=sys.stderr)
    return 0


def measure_all(args: argparse.Namespace) -> int:
    if os.geteuid():
        sys.exit("bench: run it as root")
    mountsnap = program(args.mountsnap, "run cargo build --release, or pass --mountsnap")
    needs_criu = {"foreign", "mounts", "criu"} & set(args.sections)
    criu = program(args.criu, "pass --criu, or leave out the sections foreign, mounts and criu") if needs_criu else None
    for peer in ("tar", "gzip", "pigz", "zstd") if "workloads" in args.sections else ():
        program(peer, "install it")
    args.results.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="mountsnap-bench-") as name:
        scratch = Path(name)
        setup = Setup(mountsnap, criu, scratch / "root", scratch / "bin", args.scale, args.workloads, args.real_files)
        return linux.isolated(lambda: run_cases(args, setup, scratch))


def write_docs(results: Results, blocks: dict[str, str]) -> None:
    """What was not measured stays as it is."""

    def refill(marked: re.Match[str]) -> str:
        text = blocks[marked[1]]
        return f"<!-- bench:{marked[1]} -->\n{text}\n<!-- /bench -->" if text else marked[0]

    page = PROJECT / "docs/performance.md"
    page.write_text(re.sub(r"<!-- bench:(\w+) -->.*?<!-- /bench -->", refill, page.read_text(), flags=re.DOTALL))
    if picture := chart.svg(results):
        page.with_suffix(".svg").write_text(picture)


def main() -> int:
    args = arguments()
    try:
        if not args.report and (status := measure_all(args)):
            return status
    except KeyboardInterrupt:
        return 130
    results = Results.load(args.results)
    blocks = Tables(results).blocks
    print("\n\n".join(filter(None, blocks.values())))
    if args.write_docs:
        write_docs(results, blocks)
    return 1 if results.failures else 0
