import numpy as np
import torch
from hypothesis import given, strategies as st

from sapwood.core.images import FIRST_IMAGE_ID
from sapwood.engine.backends.generic.blocks import plan_blocks
from sapwood.engine.tree.image_layout import image_spans
from sapwood.engine.tree.micro_batches import schedule_tree
from sapwood.engine.tree.prefix_cache import PrefixCache
from sapwood.engine.tree.prefix_tree import build_tree

tokens = st.lists(st.integers(0, 2), min_size=1, max_size=9)
batches = st.lists(tokens, min_size=1, max_size=14)


def prefixes(sequences):
    return {tuple(sequence[: n + 1]) for sequence in sequences for n in range(len(sequence))}


@given(batches)
def test_a_tree_has_one_node_per_distinct_prefix(sequences):
    tree = build_tree([np.array(sequence) for sequence in sequences])
    assert len(tree.tokens) == len(prefixes(sequences))
    assert [tree.tokens[path].tolist() for path in tree.paths] == sequences


@given(batches, st.integers(1, 30), st.none() | st.integers(1, 4))
def test_micro_batches_train_each_node_once_after_its_descendants(sequences, budget, max_branches):
    schedule = schedule_tree(
        [np.array(sequence) for sequence in sequences],
        budget,
        lambda branches: len(branches) <= (max_branches or budget),
    )
    nodes = list(range(len(prefixes(sequences))))
    assert [node for batch in schedule.forward for node in batch.nodes] == nodes
    assert [node for batch in schedule.backward if not batch.is_repeated for node in batch.nodes[::-1]] == nodes[::-1]
    repeated = [node for batch in schedule.backward if batch.is_repeated for node in batch.nodes]
    assert sorted(repeated) == sorted({node for batch in schedule.forward for node in batch.ancestors})
    paths = prefixes(path.tolist() for path in schedule.paths)
    for batches in schedule.forward, schedule.backward:
        rows = []
        for batch in batches:
            assert len(batch.nodes) <= budget and len(batch.tree.branches) <= (max_branches or budget)
            assert set(batch.ancestors) <= set(rows)
            rows = np.r_[batch.ancestors, batch.nodes]
            assert all(tuple(rows[branch.path]) in paths for branch in batch.tree.branches)


@given(batches, st.integers(1, 12))
def test_no_pass_holds_part_of_an_image_that_must_be_whole(sequences, budget):
    """Each 1 becomes an image of 5 tokens."""
    image = list(range(FIRST_IMAGE_ID, FIRST_IMAGE_ID + 5))
    arrays = [np.concatenate([image if token == 1 else [token] for token in sequence]) for sequence in sequences]
    schedule = schedule_tree(arrays, budget, whole_images=True)
    assert sum(len(batch.nodes) for batch in schedule.forward) == len(prefixes(x.tolist() for x in arrays))
    for batch in schedule.backward:
        assert len(batch.nodes) <= max(budget, 5)
        assert all(stop - start == 5 for start, stop in image_spans(batch.tree.tokens))


def test_micro_batches_are_cut_between_groups_not_through_them():
    sequences = [np.array([0] * 5 + [group] * 20 + [member] * 10) for group in (1, 2, 3) for member in (4, 5, 6, 7)]
    passes = [(len(batch.nodes), batch.is_repeated) for batch in schedule_tree(sequences, 80).backward]
    assert passes == [(5, True), (60, False), (60, False), (65, False)]


def test_a_block_gathers_only_its_ancestors():
    tree = build_tree([np.array([0] * 128 + [branch] * 128) for branch in range(1, 41)])
    assert max(block.keys.numel() for block in plan_blocks(tree.branches, torch.device("cpu"))) == 256


@given(st.lists(st.tuples(st.sampled_from("ab"), tokens, st.integers(0, 3), st.booleans()), max_size=40))
def test_a_filled_slot_always_holds_the_prefix_that_asks_for_it(requests):
    cache, contents, live = PrefixCache(capacity=16), {}, []
    for root, prompt, extra, stays in requests:
        while (lease := cache.lease(root, prompt, len(prompt) + extra)) is None:
            cache.release(live.pop(0)[0])
        live.append((lease, root, prompt + [1] * extra))
        if not stays:
            for lease, root, sequence in live:
                cache.extend(lease, sequence)
                for depth, slot in enumerate(lease.path.tolist()):
                    if slot not in cache.filled:
                        cache.filled.add(slot)
                        contents[slot] = (root, sequence[: depth + 1])
                    assert contents[slot] == (root, sequence[: depth + 1])
            cache.release(live.pop()[0])
        assert cache.size <= 16
