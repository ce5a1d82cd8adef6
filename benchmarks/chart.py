"""The README's chart, as SVG: how long each way takes for attention, in multiples of njt's time."""

from xml.sax.saxutils import escape

WAYS = {
    "njt": "njt",
    "loop": "a loop",
    "buckets": "length buckets",
    "padding": "padding",
    "danling": "DanLing",
    "nested": "torch.nested",
}
PANELS = {"short": "512 short sequences", "text": "64 texts", "long": "8 long sequences"}
LABELS, PANEL, BAR, ROW, TOP = 110, 230, 155, 24, 74
LONGEST_BAR = 10  # in multiples; a longer bar is cut, and its figure tells the rest


def _text(x: float, y: float, words: str, **style: object) -> str:
    attributes = " ".join(f'{key.replace("_", "-")}="{value}"' for key, value in style.items())
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def draw(results: dict) -> str:
    rows, machine = results["sections"]["workloads"][0]["rows"], results["machine"]
    width, height = LABELS + PANEL * len(PANELS), TOP + ROW * len(WAYS) + 10
    title = "Time for attention, forward and backward, in multiples of njt's (shorter is better)"
    about = f"{machine['device']}, {machine['threads']} threads, torch {machine['torch']}, float32"
    parts = [
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(10, 22, title, font_size=15, font_weight="bold"),
        _text(10, 40, about, fill="#555"),
    ]
    for line, label in enumerate(WAYS.values()):
        parts.append(_text(LABELS - 10, TOP + ROW * line + 13, label, text_anchor="end"))
    for column, (workload, heading) in enumerate(PANELS.items()):
        left, cells = LABELS + PANEL * column, rows[f"{workload} full, with backward"]
        parts.append(_text(left, TOP - 8, heading, font_weight="bold"))
        for line, way in enumerate(WAYS):
            top, times = TOP + ROW * line, 1.0 if way == "njt" else cells.get(f"x {way}")
            if times is None:
                parts.append(_text(left, top + 13, "not run", fill="#777"))
                continue
            length = BAR * min(times, LONGEST_BAR) / LONGEST_BAR
            colour = "#1f6feb" if way == "njt" else "#b6bdc6"
            parts.append(
                f'<rect x="{left}" y="{top}" width="{length:.1f}" height="17" fill="{colour}"/>'
            )
            cut = " (cut)" if times > LONGEST_BAR else ""
            parts.append(_text(left + length + 5, top + 13, f"{times:.{0 if cut else 1}f}{cut}"))
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    font = 'font-family="sans-serif" font-size="12" fill="#111"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *parts, "</svg>\n"]
    )
