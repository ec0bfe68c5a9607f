"""The chart: how much file data each tool dumps and restores in a second."""

from cases import WORKLOADS
from results import STAGES, Results
from tools import GZIP, OURS, PIGZ, ZSTD

COLOURS = {OURS: "#d9480f", ZSTD: "#1c7ed6", PIGZ: "#74c0fc", GZIP: "#868e96"}
WIDTH, LEFT, TOP = 860, 100, 84
PANEL, LONGEST_BAR = 380, 320
BAR, GAP = 13, 14


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{words}</text>'


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{BAR - 2}" fill="{colour}"/>'


def svg(results: Results) -> str | None:
    """None if no workload was measured."""
    speeds = {
        (case, tool, stage): results.data_bytes[case] / run.seconds / 1e6
        for case in WORKLOADS
        for tool in COLOURS
        for stage in STAGES
        if (run := results.best(case, tool, stage))
    }
    if not speeds:
        return None
    cases = list(dict.fromkeys(case for case, _, _ in speeds))
    group = len(COLOURS) * BAR + GAP
    height = TOP + len(cases) * group
    parts = [f'<rect width="{WIDTH}" height="{height}" fill="white"/>']
    for index, (tool, colour) in enumerate(COLOURS.items()):
        parts += [_bar(LEFT + 170 * index, 18, 22, colour), _text(LEFT + 170 * index + 28, 28, tool)]
    for index, stage in enumerate(STAGES):
        title = f"{stage.title()}, MB of file data a second"
        parts.append(_text(LEFT + index * PANEL, TOP - 16, title, 'font-size="15" font-weight="bold"'))
    for index, case in enumerate(cases):
        parts.append(_text(LEFT - 12, TOP + index * group + 2 * BAR + 3, case, 'text-anchor="end"'))
    for (case, tool, stage), speed in speeds.items():
        x = LEFT + STAGES.index(stage) * PANEL
        y = TOP + cases.index(case) * group + list(COLOURS).index(tool) * BAR
        width = LONGEST_BAR * speed / max(speeds.values())
        parts += [_bar(x, y, width, COLOURS[tool]), _text(x + width + 5, y + 9, f"{speed:,.0f}", 'font-size="11"')]
    frame = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    font = 'font-family="sans-serif" font-size="13" fill="#212529"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame} {font}>', *parts, "</svg>\n"])
