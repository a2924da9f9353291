"""Telling whether two addresses are one page."""

from __future__ import annotations

import re
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

_TRACKING = re.compile(r"utm_.*|[fg]b?clid|msclkid|srsltid|mc_[ce]id|ref_src|igshid|_ga")


def canonical_url(url: str) -> str:
    """One spelling for a page: no `www.`, tracking, fragment or final slash, and always https."""
    try:
        parts = urlsplit(url.strip())
        port = "" if parts.port in (None, 80, 443) else f":{parts.port}"
    except ValueError:
        return url
    host = re.sub(r"^(?:www\.|m\.)(?=.*\.)|(?<=\.)m\.(?=.*\.)", "", parts.hostname or "")
    path = re.sub(r"/(?:index\.html?)?$", "", quote(unquote(parts.path), safe="/()@,:+~!'"))
    asked = sorted(
        pair for pair in parse_qsl(parts.query, True) if not _TRACKING.fullmatch(pair[0])
    )
    route = f"#{parts.fragment}" if parts.fragment.startswith(("/", "!")) else ""
    query = f"?{urlencode(asked)}" if asked else ""
    return f"https://{host}{port}{path}{query}{route}"
