import pytest

from iter_plugins.core.filters import all_of, matches


@pytest.mark.parametrize(
    ("level", "is_within", "is_outside"),
    [(5, True, False), (1, False, True), ("high", False, False)],
)
def test_a_value_that_cannot_be_compared_passes_neither_a_range_nor_its_negation(
    level, is_within, is_outside
):
    rule = {"level": {"$gt": 3}}
    assert matches(all_of(rule), {"level": level}) == is_within
    assert matches(all_of({"$nor": [rule]}), {"level": level}) == is_outside
