"""The README's table and its chart."""

from html import escape

from context import BASELINE
from results import Measurement, Results, Row, find_row
from tables import figure, markdown, number

#: Each headline's title, table and job.
HEADLINES = [
    ("Upload a NumPy array", "frameworks", "Up"),
    ("Download into a NumPy array", "frameworks", "Down, existing array"),
    ("Feed 4.8 MB images in random order", "frameworks", "4.8 MB frames in random order"),
    ("Load a model from a cached file", "model-files", "Load the model"),
    ("Load compressed frames from HDF5", "stores", "HDF5, bitshuffle-LZ4, noisy"),
    ("Upload 8-bit pixels as float32", "wire", "u8 to f32, pageable"),
    ("Run a model from host memory, one pass", "passes", "`offload`, 16 tokens"),
    ("Backproject a CT scan into 512³ voxels", "ct", "512³"),
]
#: These bound a job, or are pinflow itself. They are not other tools.
NOT_TOOLS = [BASELINE, "its kernels alone", "weights on the GPU"]

WIDTH = 760
BARS_LEFT = 260
LONGEST_BAR = 400
BAR_HEIGHT = 16
JOB_HEIGHT = 46
BARS_TOP = 84


def headline_rows(results: Results) -> list[tuple[str, Row]]:
    rows = [(title, find_row(results.rows, table, job)) for title, table, job in HEADLINES]
    return [(title, row) for title, row in rows if row]


def fastest_tool(row: Row) -> tuple[str, Measurement] | None:
    tools = [(name, peer) for name, peer in row.peers.items() if peer and name not in NOT_TOOLS]
    return max(tools, key=lambda tool: tool[1].rate, default=None)


def hardware(results: Results) -> str:
    return f"{results.machine['card']} with {results.machine['cores']} CPU cores"


def table(results: Results) -> str:
    def cells(title: str, row: Row) -> dict[str, str]:
        tool = fastest_tool(row)
        return {
            "Job": title,
            "pinflow": f"{number(figure(row, row.measurement))} {row.unit}",
            "× the link's rate": f"{row.of_link:.2f}" if row.unit == "GB/s" else "",
            "The fastest other tool": (
                f"{tool[0]}: {number(figure(row, tool[1]))} {row.unit}" if tool else ""
            ),
        }

    rows = [cells(title, row) for title, row in headline_rows(results)]
    if not rows:
        return "The headline jobs were not run."
    body = markdown(rows, lambda title: title in ("pinflow", "× the link's rate"))
    return f"From one run: {hardware(results)}.\n\n{body}"


def bar(top: int, length: float, colour: str, label: str) -> list[str]:
    return [
        f'<rect x="{BARS_LEFT}" y="{top}" width="{length:.1f}" height="{BAR_HEIGHT}" '
        f'fill="{colour}"/>',
        f'<text x="{BARS_LEFT + length + 6:.1f}" y="{top + 12}" font-size="12" stroke="#fff" '
        f'stroke-width="4" paint-order="stroke">{escape(label)}</text>',
    ]


def chart(results: Results) -> str | None:
    """pinflow's rate above the fastest other tool's, for each headline that is a rate."""
    rows = [(title, row) for title, row in headline_rows(results) if row.unit == "GB/s"]
    if not rows:
        return None
    link = rows[0][1].link or 0
    tools = [fastest_tool(row) for _, row in rows]
    rates = [row.measurement.rate for _, row in rows] + [tool[1].rate for tool in tools if tool]
    scale = LONGEST_BAR / max(link, *rates)
    height = BARS_TOP + JOB_HEIGHT * len(rows)
    link_x = f"{BARS_LEFT + link * scale:.1f}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="24" font-size="15" font-weight="bold">'
        "GB/s delivered, beside the fastest other tool</text>",
        f'<text x="12" y="44" font-size="12" fill="#666">{escape(hardware(results))}</text>',
        f'<path d="M{link_x} {BARS_TOP - 12}V{height - 6}" stroke="#666" stroke-dasharray="4"/>',
        f'<text x="{link_x}" y="{BARS_TOP - 18}" font-size="12" fill="#666" text-anchor="middle">'
        f"The link: {number(link / 1e9)}</text>",
    ]
    for index, ((title, row), tool) in enumerate(zip(rows, tools, strict=True)):
        top = BARS_TOP + JOB_HEIGHT * index
        rate = row.measurement.rate
        parts.append(
            f'<text x="{BARS_LEFT - 10}" y="{top + 21}" text-anchor="end">{escape(title)}</text>'
        )
        parts += bar(top, rate * scale, "#1f6feb", f"{number(rate / 1e9)} pinflow")
        if tool:
            name, peer = tool
            label = f"{number(peer.rate / 1e9)} {name.replace('`', '')}"
            parts += bar(top + BAR_HEIGHT + 2, peer.rate * scale, "#9aa4af", label)
    return "\n".join([*parts, "</svg>\n"])
