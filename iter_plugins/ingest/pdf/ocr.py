"""Reading a scanned page with RapidOCR, whose models come in its wheel."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from statistics import median
from typing import Any

from iter_plugins.core.errors import needs_extra
from iter_plugins.ingest.pdf.lines import Line

_LONGEST_SIDE = 2_000
"""The longer side of a rendered page, in pixels. The detector scales a larger image down."""


def recognised_lines(page: Any) -> list[Line]:
    """Return the lines that OCR finds on a page, from the top.

    All get one size, since a box's height says too little of the type.
    """
    scale = _LONGEST_SIDE / max(page.get_size())
    engine = _engine()
    result = engine(page.render(scale=scale).to_numpy()[:, :, :3].copy())
    if not result.txts:
        return []
    boxes = result.boxes / scale
    size = median(float(box[3][1] - box[0][1]) for box in boxes)
    cells = [
        Line(
            text.strip(),
            size,
            bottom=-float(box[:, 1].mean()),
            left=float(box[0][0]),
            right=float(box[1][0]),
        )
        for text, box in zip(result.txts, boxes, strict=True)
        if text.strip()
    ]
    rows: list[list[Line]] = []
    for cell in sorted(cells, key=lambda cell: -cell.bottom):
        if not rows or rows[-1][0].bottom - cell.bottom > size / 2:
            rows.append([])
        rows[-1].append(cell)
    return [_joined(sorted(row, key=lambda cell: cell.left)) for row in rows]


def _joined(cells: list[Line]) -> Line:
    """Return the cells of one row, given from left to right, as one line."""
    first = cells[0]
    text = " ".join(cell.text for cell in cells)
    return Line(text, first.size, first.bottom, first.left, cells[-1].right)


@cache
def _engine() -> Any:
    """Load RapidOCR with the models in its wheel, once. It needs the `ocr` extra."""
    with needs_extra("ocr"):
        import rapidocr

    # Without these paths it would try to download its models.
    folder = Path(rapidocr.__file__).with_name("models")
    paths = {
        f"{step}.model_path": str(next(folder.glob(f"*_{step.lower()}_*.onnx")))
        for step in ("Det", "Cls", "Rec")
    }
    return rapidocr.RapidOCR(params={**paths, "Global.log_level": "error"})
