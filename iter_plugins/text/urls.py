"""Telling whether two addresses are one page."""

from __future__ import annotations

import re
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

_TRACKING = re.compile(r"utm_.*|[fg]b?clid|msclkid|srsltid|mc_[ce]id|ref_src|igshid|_ga")


def canonical_url(url: str) -> str:
    """Return one spelling for a page: https, with no `www.`, tracking, anchor or final slash.

    Also dropped are `m.` and `index.html`, and parameters are sorted. An anchor that is a route
    ("#/", "#!") stays, and a URL that cannot be parsed is returned as it is.
    """
    try:
        parts = urlsplit(url.strip())
        port = "" if parts.port in (None, 80, 443) else f":{parts.port}"
    except ValueError:
        return url
    host = re.sub(r"^(?:www\.|m\.)(?=.*\.)|(?<=\.)m\.(?=.*\.)", "", parts.hostname or "")
    path = re.sub(r"/(?:index\.html?)?$", "", quote(unquote(parts.path), safe="/()@,:+~!'"))
    parameters = parse_qsl(parts.query, keep_blank_values=True)
    asked = sorted((name, value) for name, value in parameters if not _TRACKING.fullmatch(name))
    route = f"#{parts.fragment}" if parts.fragment.startswith(("/", "!")) else ""
    query = f"?{urlencode(asked)}" if asked else ""
    return f"https://{host}{port}{path}{query}{route}"
