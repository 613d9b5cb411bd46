import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cpukernels as ck
from cpukernels.testing import assert_close
from cpukernels.testing.memory import guarded
from cpukernels.testing.strategies import arrangements, random_values, sizes
from tests.support.checks import assert_same_bits_on_any_threads, check
from tests.support.memory import read_only


def scattered(lengths, page_size, kv_heads, depths, dtype="float32"):
    """Pages in a random order, a table with rubbish past each length, and the dense caches."""
    counts = [-(-length // page_size) for length in lengths]
    order = iter(np.random.default_rng(0).permutation(sum(counts) + 1))
    table = np.full((len(lengths), max(counts) + 1), -(2**31), np.int32)
    pages = [np.full((sum(counts) + 1, kv_heads, page_size, d), np.nan, dtype) for d in depths]
    caches = []
    for b, length in enumerate(lengths):
        table[b, : counts[b]] = [next(order) for _ in range(counts[b])]
        caches.append([random_values((kv_heads, length, d), dtype, b + d) for d in depths])
        entry, slot = np.divmod(np.arange(length), page_size)
        for paged, dense in zip(pages, caches[b], strict=True):
            paged[table[b, entry], :, slot] = dense.swapaxes(0, 1)
    return *pages, table, caches


def check_paged(q, k_pages, v_pages, table, lengths, caches, **options):
    paged = q, k_pages, v_pages, table, lengths
    check(ck.paged_attention, *paged, dtype=q.dtype, arrange_out=guarded, **options)
    for x, cache, result in zip(q, caches, ck.paged_attention(*paged, **options), strict=True):
        assert_close(result, ck.attention, x, *cache, causal=True, **options)


@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("f2", "bfloat16"))]
)
@given(data=st.data())
def test_every_algorithm_agrees_with_the_gathered_cache(dtype, data):
    draw = data.draw
    lengths = draw(st.lists(sizes(0, 200) | sizes(500, 1100), min_size=1, max_size=3))
    kv_heads, group = draw(st.integers(1, 2)), draw(st.sampled_from([1, 4]))
    depths, queries = (draw(sizes(1, 40)), draw(sizes(1, 70))), draw(st.sampled_from([1, 4, 64]))
    page_size = draw(st.sampled_from([1, 3, 16, 100]))
    *paged, caches = scattered(lengths, page_size, kv_heads, depths, dtype)
    check_paged(
        random_values((len(lengths), kv_heads * group, queries, depths[0]), "f4"),
        *(draw(arrangements)(x) for x in (*paged, np.array(lengths, "u2"))),
        caches,
        scale=draw(st.sampled_from([None, 0.5])),
        window=draw(st.none() | sizes(1, 600)),
        softcap=draw(st.sampled_from([None, 3.0])),
    )


def test_sequences_may_share_pages_and_drop_those_before_the_window():
    k_pages, v_pages, table, [(k, v)] = scattered([64], 16, 2, (8, 8))
    table, caches = np.tile(table, (2, 1)), [(k, v), (k[:, :40], v[:, :40])]
    q = random_values((2, 2, 1, 8), "f4")
    check_paged(q, k_pages, v_pages, table, [64, 40], caches)
    table[0, :2] = table[1, 3] = -1
    check_paged(q, k_pages, v_pages, table, [64, 40], caches, window=32)
    with pytest.raises(IndexError, match=r"page_table\[0, 1\] is -1"):
        ck.paged_attention(q, k_pages, v_pages, table, [64, 40], window=33)


def test_tables_of_different_widths_share_a_plan_and_keep_their_own_limits():
    k_pages, v_pages, table, caches = scattered([30, 9], 16, 1, (8, 8))
    q = random_values((2, 1, 1, 8), "f4")
    for width in (5, 2, 16):
        wide = np.pad(table[:, :2], ((0, 0), (0, width - 2)))
        check_paged(q, k_pages, v_pages, wide, np.array([30, 9]), caches)
        with pytest.raises(ValueError, match=rf"lengths\[1\] .* room for {width} pages"):
            ck.paged_attention(q, k_pages, v_pages, wide, np.array([30, 16 * width + 1]))


def test_threads_change_no_bit():
    *paged, _ = scattered([3000, 5, 700], 16, 2, (32, 32))
    q = random_values((3, 8, 1, 32), "f4")
    assert_same_bits_on_any_threads(ck.paged_attention, q, *paged, [3000, 5, 700])


def test_reproducible_mode_gives_the_bits_of_dense_attention():
    *paged, [(k, v)] = scattered([700], 16, 1, (24, 24))
    q = random_values((1, 4, 1, 24), "f4")
    with ck.config(mode="reproducible"):
        np.testing.assert_array_equal(ck.paged_attention(q, *paged, [700]), ck.attention(q, k, v))


BAD_TABLES = [
    ({"page_table": [[0, 3]]}, IndexError, r"page_table\[0, 1\] is 3"),
    ({"page_table": [[0, -1]]}, IndexError, r"page_table\[0, 1\] is -1"),
    ({"page_table": np.uint64([[0, 2**63]])}, IndexError, "is 9223372036854775808"),
    ({"marks": [9]}, ValueError, r"\[0\] is 9, expected 0 to"),
    ({"marks": [-1]}, ValueError, r"\[0\] is -1, expected 0 to"),
    ({"marks": [2**63 - 1]}, ValueError, "expected 0 to"),
    ({"marks": [5.0]}, TypeError, "has dtype float64, expected an integer"),
    ({"marks": [5, 5]}, ValueError, "with B = 1"),
    ({"page_table": [[True, True]]}, TypeError, "page_table has dtype bool"),
    ({"page_table": [0, 1]}, ValueError, r"page_table has shape \(2,\), expected \(B, n\)"),
    ({"v_pages": np.zeros((3, 1, 5, 2), "f4")}, ValueError, "with page_size = 4 as in k_pages"),
    ({"v_pages": np.zeros((3, 1, 4, 2), "i4")}, TypeError, "v_pages has dtype int32"),
    ({x: np.zeros((3, 1, 0, 2), "f4") for x in ("k_pages", "v_pages")}, ValueError, "0 tokens"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD_TABLES)
def test_a_bad_table_raises_before_anything_is_written(changes, error, message):
    pages, new = np.zeros((2, 3, 1, 4, 2), "f4"), np.ones((1, 1, 2, 2), "f4")
    good = {"k_pages": pages[0], "v_pages": pages[1], "page_table": [[0, 1]], "marks": [5]}
    arguments, out = (good | changes).values(), new.copy()
    with pytest.raises(error, match=f"paged_attention: .*{message}"):
        ck.paged_attention(new, *arguments, out=out)
    with pytest.raises(error, match=f"paged_append: .*{message}"):
        ck.paged_append(*arguments, new, new)
    assert out.all()
    assert not pages.any()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@given(data=st.data())
def test_append_writes_the_new_tokens_and_nothing_else(dtype, data):
    starts, count = (
        data.draw(st.lists(sizes(0, 40), min_size=1, max_size=3)),
        data.draw(sizes(0, 40)),
    )
    page_size, depths = data.draw(st.sampled_from([1, 3, 16])), (data.draw(sizes(0, 40)), 17)
    *expected, table, _ = scattered(
        [start + count for start in starts], page_size, 2, depths, dtype
    )
    new = [random_values((len(starts), 2, count, d), "f4", d) for d in depths]
    pages = [data.draw(arrangements)(x) for x in expected]
    assert ck.paged_append(*pages, table, starts, *map(data.draw(arrangements), new)) is None
    for result, reference, rows in zip(pages, expected, new, strict=True):
        for b, start in enumerate(starts):
            entry, slot = np.divmod(start + np.arange(count), page_size)
            reference[table[b, entry], :, slot] = rows[b].swapaxes(0, 1)
        np.testing.assert_array_equal(result, reference)


def test_append_may_take_its_rows_from_the_pages_and_the_last_sequence_wins():
    k_pages, v_pages = np.arange(8, dtype="f4").reshape(2, 2, 1, 2, 1)
    ck.paged_append(k_pages, v_pages, [[0], [0]], [0, 0], v_pages, k_pages[::-1])
    assert (k_pages.ravel().tolist(), v_pages.ravel().tolist()) == ([6, 7, 2, 3], [0, 1, 6, 7])


def test_append_needs_pages_that_it_can_write_and_room_for_all_tokens():
    pages, new = np.zeros((1, 1, 2, 1), "f4"), np.ones((1, 1, 2, 1), "f4")
    with pytest.raises(ValueError, match="v_pages is read-only"):
        ck.paged_append(pages, read_only(pages), [[0]], [0], new, new)
    with pytest.raises(TypeError, match=r"v_pages must be an array.*got list"):
        ck.paged_append(pages, pages.tolist(), [[0]], [0], new, new)
    with pytest.raises(ValueError, match=r"starts\[0\] is 1, expected 0 to 0"):
        ck.paged_append(pages, pages, [[0]], [1], new, new)
    assert not pages.any()


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u4", ">i8"])
def test_a_table_of_any_integers_is_checked_at_every_call(dtype):
    k_pages, v_pages, table, _ = scattered([40, 9], 16, 1, (8, 8))
    table, lengths = np.asfortranarray(table.astype(dtype)), np.array([40, 0, 9], dtype)[::2]
    arguments = random_values((2, 1, 1, 8), "f4"), k_pages, v_pages, table, lengths
    expected = ck.paged_attention(*arguments[:3], table.tolist(), [40, 9])
    for _ in range(3):  # the last takes the way of a repeated call
        np.testing.assert_array_equal(ck.paged_attention(*arguments), expected)
    table[1, 0] = 5
    with pytest.raises(IndexError, match=r"page_table\[1, 0\] is 5"):
        ck.paged_attention(*arguments)
    lengths[0] = 65
    with pytest.raises(ValueError, match=r"lengths\[0\] is 65"):
        ck.paged_attention(*arguments)


@pytest.mark.parametrize(("sequences", "width"), [(2**54, 1), (1, 2**54)])
def test_an_impossible_allocation_raises_memory_error(sequences, width):
    pages, new = np.zeros((1, 1, 2, 1), "f4"), np.broadcast_to(np.float32(1), (sequences, 1, 1, 1))
    table, marks = np.broadcast_to(0, (sequences, width)), np.broadcast_to(1, sequences)
    with pytest.raises(MemoryError):
        ck.paged_attention(new, pages, pages, table, marks)
    with pytest.raises(MemoryError):
        ck.paged_append(pages, pages, table, marks, new, new)
    assert not pages.any()
