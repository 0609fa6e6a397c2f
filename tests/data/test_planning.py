from hypothesis import given
from hypothesis import strategies as st

from litpost.data import Demonstration, Planner, TokenSequence
from litpost.data.planning import measured, minibatches
from litpost.data.sequences import as_ids
from litpost.data.tree import PrefixTree
from litpost.distributed import Ranks
from litpost.objectives import Unit
from tests.support import CPU

# Few distinct ids, so that prefixes are often shared.
rows = st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=9)
items = st.lists(rows, min_size=1, max_size=2).map(
    lambda parts: Demonstration([TokenSequence.of_completion(ids, [7]) for ids in parts])
)


@given(st.lists(rows, min_size=1, max_size=8))
def test_a_tree_has_each_prefix_once_and_its_ancestors_are_its_own_prefixes(sequences):
    tree = PrefixTree([as_ids(ids) for ids in sequences])
    prefixes = {}
    for ids, path in zip(sequences, tree.paths, strict=True):
        assert tree.ids[path].tolist() == ids and tree.positions[path].tolist() == list(range(len(ids)))
        prefixes |= {node: tuple(ids[: depth + 1]) for depth, node in enumerate(path)}
    assert len(tree) == len(prefixes) == len(set(prefixes.values()))
    for node, prefix in prefixes.items():
        for other, shorter in prefixes.items():
            assert (other <= node < tree.subtree_ends[other]) == (prefix[: len(shorter)] == shorter)


@given(st.lists(items, max_size=12), st.integers(1, 40), st.integers(1, 5), st.booleans())
def test_every_item_is_in_one_pack_and_packs_keep_to_the_budget(batch, budget, ranks, share):
    updates = [Planner(Ranks(rank, ranks), budget, share, CPU).update(batch) for rank in range(ranks)]
    packs = [pack for update in updates for pack in update.packs]
    assert sorted(id(item) for pack in packs for item in pack.items) == sorted(map(id, batch))
    for pack in packs:
        padded = len(pack.sequences) * max(len(sequence.inputs) for sequence in pack.sequences)
        assert len(pack.items) == 1 or (len(pack.tree) if share else padded) <= budget
    sequences = sum(len(item.sequences) for item in batch)
    for update in updates:
        counts = [update.count(unit) for unit in (Unit.TOKENS, Unit.SEQUENCES, Unit.ITEMS)]
        assert counts == [sequences, sequences, len(batch)]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=30), st.integers(2, 6))
def test_ranks_are_balanced_to_within_one_item(lengths, ranks):
    batch = [
        Demonstration([TokenSequence.of_completion([row] * length, [7])])
        for row, length in enumerate(lengths)
    ]
    shares = [Planner(Ranks(rank, ranks), 10_000, True, CPU).packs(batch) for rank in range(ranks)]
    assert max(sum(len(pack.tree) for pack in packs) for packs in shares) <= sum(lengths) / ranks + max(
        lengths
    )


def test_a_tree_over_the_budget_splits_by_repeating_its_prefix():
    group = [Demonstration([TokenSequence.of_completion([1] * 20, [sample] * 6)]) for sample in range(2, 8)]
    assert [len(pack.tree) for pack in Planner(Ranks(), 35, True, CPU).packs(group)] == [35, 35]


@given(st.integers(1, 30), st.integers(1, 40), st.integers(0, 9))
def test_minibatches_hold_each_item_once(count, size, seed):
    parts = minibatches(range(count), size, (seed,))
    assert sorted(item for part in parts for item in part) == list(range(count))
    assert all(len(part) == size for part in parts[:-1])


@given(st.lists(items, max_size=9), st.integers(1, 4), st.integers(1, 30), st.booleans())
def test_fillers_give_every_rank_as_many_packs_and_change_no_other(batch, count, budget, shares_prefixes):
    plain, filled = (
        [
            Planner(Ranks(rank, count), budget, shares_prefixes, CPU, lockstep).packs(batch)
            for rank in range(count)
        ]
        for lockstep in (False, True)
    )
    assert set(map(len, filled)) == {max(map(len, plain))}
    for expected, packs in zip(plain, filled, strict=True):
        assert [found for _, found in measured(packs, lambda pack: pack.items)] == [
            pack.items for pack in expected
        ]
