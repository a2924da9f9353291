"""What import-linter does not check of the package's shape."""

import pytest


def test_no_two_files_import_each_other():
    graph = pytest.importorskip("grimp").build_graph("iter_plugins", cache_dir=None)
    pairs = {(a, b) for a in graph.modules for b in graph.find_modules_directly_imported_by(a)}
    assert {(a, b) for a, b in pairs if (b, a) in pairs} == set()
