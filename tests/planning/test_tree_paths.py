import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bee_core.planning import Tree


@given(st.lists(st.integers(0, 10**6), max_size=60))
def test_a_trees_paths_lead_to_every_row_and_write_each_once(picks):
    parents = [-1, *(pick % (row + 1) for row, pick in enumerate(picks))]
    tree = Tree.of(parents)
    for row, depth in enumerate(tree.depths):
        path = tree.paths[tree.path_of_row[row]][: depth + 1]
        assert path[-1] == row
        assert [parents[step] for step in path] == [-1, *path[:-1]]
    written = [path[first:] for path, first in zip(tree.paths, tree.first_outputs, strict=True)]
    assert sorted(np.concatenate(written)) == list(range(len(parents)))
    assert sum(map(len, tree.paths)) <= (len(parents) + 1) ** 2 // 4
