"""Small PDF files, written by hand."""

from typing import NamedTuple


class At(NamedTuple):
    """Text at a place of its own. It stays on the line of the one before if `is_beside`."""

    text: str
    x: int = 50
    size: int = 11
    is_bold: bool = False
    is_beside: bool = False


def cells(*texts, xs=(50, 350, 450)):
    """A row of a table."""
    placed = [(text, x) for text, x in zip(texts, xs, strict=True) if text]
    return [At(text, x, is_beside=number > 0) for number, (text, x) in enumerate(placed)]


def pdf(*pages, names="", title="", bookmarks=()):
    """Each page is a list of lines. An empty line leaves a gap.

    `names` maps three of the font's codes to Unicode. A bookmark is a title with its page, from 0.
    """
    mapping = f"1 begincodespacerange <00> <FF> endcodespacerange 3 beginbfchar {names} endbfchar"
    kids = " ".join(f"{8 + 2 * n} 0 R" for n in range(len(pages)))
    first_mark = 8 + 2 * len(pages)
    objects = [
        "<</Type/Catalog/Pages 2 0 R/Outlines 7 0 R>>",
        f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]/MediaBox[0 0 600 800]>>",
        f"<</Type/Font/Subtype/Type1/BaseFont/Helvetica{'/ToUnicode 4 0 R' if names else ''}>>",
        stream(mapping),
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica-Bold>>",
        f"<</Title({title})>>",
        f"<</First {first_mark} 0 R>>" if bookmarks else "<<>>",
    ]
    fonts = "/Resources<</Font<</F 3 0 R/B 5 0 R>>>>"
    for n, lines in enumerate(pages):
        objects += [
            f"<</Type/Page/Parent 2 0 R/Contents {9 + 2 * n} 0 R{fonts}>>",
            stream(drawn(lines)),
        ]
    for n, (name, page) in enumerate(bookmarks, 1):
        following = f"/Next {first_mark + n} 0 R" if n < len(bookmarks) else ""
        objects.append(f"<</Title({name})/Dest[{8 + 2 * page} 0 R/Fit]{following}>>")
    body = "".join(f"{n} 0 obj {one} endobj\n" for n, one in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R/Info 6 0 R>>"


def stream(text):
    return f"<</Length {len(text)}>>stream\n{text}\nendstream"


def drawn(lines):
    y = 770
    commands = []
    for line in lines:
        for part in line if isinstance(line, list) else [line]:
            at = At(part) if isinstance(part, str) else part
            y -= 0 if at.is_beside else at.size + 3
            font = "B" if at.is_bold else "F"
            commands.append(f"BT /{font} {at.size} Tf {at.x} {y} Td ({at.text}) Tj ET")
    return " ".join(commands)
