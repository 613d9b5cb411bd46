import pytest

from tests.support.checks import run_python

pytestmark = pytest.mark.thorough

# Most calls repeat one of 64 shapes. In each round, every operator also meets more new ones than
# its family remembers. Their pitches round alike, so the first round records all the paths.
MILLION_CALLS = """
    import itertools, numpy as np, psutil, cpukernels as ck
    from cpukernels.dispatch.family import _REMEMBERED

    values, weight = np.ones((64, 1300), np.float32), np.ones((24, 40), np.float32)
    operators = [
        lambda x: ck.linear(x, weight), lambda x: ck.add(x, 0.5), ck.softmax, ck.sort,
        lambda x: ck.attention(x[None, :1], x[None], x[None]),
    ]
    def view(number):
        pitch, rows = 1041 + number // 64, 1 + number % 64
        return values.ravel()[: rows * pitch].reshape(rows, pitch)[:, :40]

    new, usual = map(view, itertools.count(64)), [view(number) for number in range(64)]
    for _ in range(3):
        calls = [*itertools.islice(new, _REMEMBERED + 100), *usual * 1010]
        for x in calls:
            for op in operators:
                op(x)
        print(len(calls) * len(operators), psutil.Process().memory_info().rss)
"""


def test_a_million_calls_with_changing_shapes_have_flat_memory():
    rounds = [map(int, line.split()) for line in run_python(MILLION_CALLS).splitlines()]
    calls, resident = zip(*rounds, strict=True)
    assert sum(calls) > 10**6
    assert resident[-1] - resident[0] < 5 << 20, resident  # 8 bytes a call would show


def test_threads_that_end_give_their_workspace_back():
    printed = run_python("""
        import threading, tracemalloc, numpy as np, cpukernels as ck
        x = np.random.default_rng(0).random(100_000, np.float32)
        ck.sort(x)
        tracemalloc.start()
        for _ in range(20):
            caller = threading.Thread(target=ck.sort, args=(x,))
            caller.start()
            caller.join()
        print(ck.explain(ck.sort, x).workspace, tracemalloc.get_traced_memory()[0])
    """)
    workspace, held = map(int, printed.split())
    assert held < workspace
