import pytest

from workbench.core import WorkbenchError
from workbench.manifest import generators as g


@pytest.mark.parametrize(
    ("generator", "args"),
    [
        (g.lengths, (9, 1, 99)),
        (g.page_table, ([9, 30], 4, 50)),
        (g.slot_map, (9, 99, 2)),
        (g.sparse_topk_positions, ([30, 40], 2, 5)),
    ],
)
def test_the_seed_alone_decides(generator, args):
    assert generator(*args, seed=1) == generator(*args, seed=1) != generator(*args, seed=2)


def test_lengths_and_offsets():
    assert set(g.lengths(100, 2, 4)) == {2, 3, 4}
    assert g.cumulative_offsets([2, 0, 3]) == [0, 2, 2, 5]


def test_pages_and_slots_are_distinct():
    table = g.page_table([9, 0, 4], page_size=4, pages=4)
    assert [row.count(-1) for row in table] == [0, 3, 2]
    assert sorted(table[0] + table[2][:1]) == [0, 1, 2, 3]
    assert sorted(g.slot_map(6, 4, skipped=2)) == [-1, -1, 0, 1, 2, 3]


def test_sparse_positions_are_distinct_causal_and_padded():
    long, short = g.sparse_topk_positions([50, 2], queries=3, k=4)
    assert all(len(set(listed) & set(range(48 + query))) == 4 for query, listed in enumerate(long))
    assert list(map(sorted, short)) == [[-1] * 4, [-1, -1, -1, 0], [-1, -1, 0, 1]]


@pytest.mark.parametrize(
    ("generator", "args"),
    [(g.lengths, (1, 5, 4)), (g.page_table, ([9], 4, 2)), (g.slot_map, (5, 4))],
)
def test_the_impossible_is_refused(generator, args):
    with pytest.raises(WorkbenchError):
        generator(*args)
