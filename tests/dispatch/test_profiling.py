import contextvars
import json
import threading

import numpy as np

import cpukernels as ck
from cpukernels.dispatch.profiling import Profile, ProfiledCall


def rows(*shapes, op="op", algo="algo"):
    """The calls and the shapes in each row of a table."""
    lines = Profile([ProfiledCall(op, algo, x, 1e-3, 0) for x in shapes]).table().splitlines()
    return [(int(x.split()[2]), x.split(maxsplit=5)[5]) for x in lines[1:]]


def test_columns_stay_apart():
    calls = [
        ProfiledCall("a_long_fused_function", "a_long_algorithm", ((3,),), 1e6, 0),
        ProfiledCall("add", "vector", ((3, 4), ()), 1e-3, 0),
    ]
    assert Profile(calls).table().splitlines() == [
        "op                     algo              calls              ms  share  shapes",
        "a_long_fused_function  a_long_algorithm      1  1000000000.000   100%  (3,)",
        "add                    vector                1           1.000     0%  (3, 4) ()",
    ]
    assert Profile().table() == "op  algo  calls  ms  share  shapes"


def test_a_growing_length_has_one_row_even_where_it_equals_another_extent():
    steps = [((8, 1, 64), (2, n, 64), (2, n, 64)) for n in range(1, 101) for _layer in range(3)]
    assert rows(*steps) == [(300, "(8, 1, 64) (2, 1..100, 64) (2, 1..100, 64)")]
    assert rows(((5,),), ((6,),), ((7,),)) == [(3, "(5..7,)")]


def test_ragged_rows_are_grouped_and_layers_are_not():
    widths, lengths = (192, 576, 1536, 49152), [n * n for n in range(30, 10, -1)]
    layers = [((m, 576), (n, 576)) for n in widths for m in lengths]
    assert rows(*layers) == [(20, f"(121..900, 576) ({n}, 576)") for n in widths]
    assert len(rows(*(((1, 576), (n, 576)) for n in widths))) == 4


def test_a_long_list_of_arrays_is_cut_short():
    assert rows(((2,),) * 1000) == [(1, "(2,) " * 8 + "...")]


def test_shapes_are_those_that_were_passed():
    x, weight = np.ones((4, 64), np.float32), np.ones((40, 64), np.float32)
    packed, quantized = ck.pack_linear(weight), ck.quantize(weight, "q8_0")
    with ck.profile() as profile:
        ck.linear(x, packed, out=np.empty((4, 40), np.float32))
        ck.linear(x, quantized)
        ck.concatenate([x, weight])
        ck.add(x, 2.5)
    assert [each.shapes for each in profile.calls] == [((4, 64), (40, 64))] * 3 + [((4, 64),)]


def test_a_trace_has_each_caller_s_thread(tmp_path):
    x = np.ones(8, np.float32)
    with ck.profile() as profile:
        ck.add(x, x)
        other = threading.Thread(target=contextvars.copy_context().run, args=(ck.add, x, x))
        other.start()
        other.join()
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [each["tid"] for each in events] == [threading.get_native_id(), other.native_id]
