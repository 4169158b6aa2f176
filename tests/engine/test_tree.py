import numpy as np
import torch
from hypothesis import given, strategies as st

from sapwood.engine.backends.generic.blocks import plan_blocks
from sapwood.engine.tree.prefix_cache import PrefixCache
from sapwood.engine.tree.prefix_tree import build_tree, split_by_subtree

tokens = st.lists(st.integers(0, 2), min_size=1, max_size=9)
batches = st.lists(tokens, min_size=1, max_size=14)


def prefixes(sequences):
    return {tuple(sequence[: n + 1]) for sequence in sequences for n in range(len(sequence))}


@given(batches)
def test_a_tree_has_one_node_per_distinct_prefix(sequences):
    tree = build_tree([np.array(sequence) for sequence in sequences])
    assert len(tree.tokens) == len(prefixes(sequences))
    assert [tree.tokens[path].tolist() for path in tree.paths] == sequences


@given(batches, st.integers(1, 30))
def test_pieces_cover_the_batch_within_the_budget(sequences, budget):
    pieces = split_by_subtree([np.array(sequence) for sequence in sequences], budget)
    assert sorted(i for piece in pieces for i in piece) == list(range(len(sequences)))
    for piece in pieces:
        longest = max(len(sequences[i]) for i in piece)
        limit = budget if longest <= budget else longest + max(budget // 2, longest // 4)
        assert len(prefixes(sequences[i] for i in piece)) <= limit


def test_pieces_are_cut_between_groups_not_through_them():
    sequences = [np.array([0] * 5 + [group] * 20 + [member] * 10) for group in (1, 2, 3) for member in (4, 5, 6, 7)]
    assert split_by_subtree(sequences, 110) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


def test_a_prompt_longer_than_the_budget_is_still_shared():
    sequences = [np.array([0] * 500 + [member] * 4) for member in range(8)]
    assert split_by_subtree(sequences, 100) == [list(range(8))]


def test_the_turns_of_a_chat_that_outgrows_the_budget_stay_in_one_piece():
    chats = [np.array([0] * 5 + [member] * length) for member in (1, 2) for length in range(20, 420, 20)]
    assert split_by_subtree(chats, 100) == [list(range(20)), list(range(20, 40))]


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
