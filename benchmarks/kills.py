"""Kill a writer at random points of adds, replaces, deletes and prunes, and check what is left."""

import argparse
import tempfile
from pathlib import Path

import common  # noqa: F401
from killing import kill_writers

from iter_plugins import Index
from iter_plugins.encoders.profiles import SMALL_MODEL

options = argparse.ArgumentParser(description=__doc__)
options.add_argument("--kills", type=int, default=1000)
count = options.parse_args().kills
with tempfile.TemporaryDirectory() as folder:
    Index.create(Path(folder, "kb"), SMALL_MODEL).close()
    print(
        f"No loss and no wrong search after these kills: {dict(kill_writers(Path(folder), count))}"
    )
