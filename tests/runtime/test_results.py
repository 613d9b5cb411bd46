import pickle

import numpy as np

from cpukernels.runtime import results


def large(count=8 << 20):
    return results.new_array((count,), np.dtype("f4"))


def test_a_large_results_memory_is_reused_only_after_its_last_view():
    result = large()
    address, view = result.ctypes.data, memoryview(result[5:].view("u1")[::2])
    del result
    other = large()
    assert other.ctypes.data != address
    del view
    assert large().ctypes.data == address


def test_it_is_a_plain_array():
    result = large()
    result[:] = 1
    assert type(result) is np.ndarray
    assert result.flags.carray
    assert result.ctypes.data % 4096 == 0
    assert pickle.loads(pickle.dumps(result)).sum() == result.size


def test_little_is_kept():
    held = [large((8 + i) << 20) for i in range(5)] + [large(40 << 20)]
    del held
    assert sum(block.nbytes for block in results._spare) <= 2 * 48 << 20
