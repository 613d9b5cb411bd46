import gc
import pickle
import weakref

import numpy as np
import pytest

import cpukernels as ck
from cpukernels.testing.comparing import assert_within
from cpukernels.testing.strategies import random_values

X, WEIGHT = np.ones((1, 4, 5, 5), "f4"), np.ones((4, 4, 3, 3), "f4")
SHAPES = r"x has shape \(1, 4, 5, 5\) and weight"

SHARED_MISTAKES = [
    ({"stride": 0}, ValueError, f"stride must be from 1 .*got 0.*{SHAPES}"),
    ({"stride": 10**5000}, ValueError, "stride must be from 1"),
    ({"stride": (1, 1, 1)}, ValueError, "stride .*expected 1 or 2"),
    ({"stride": [1] * 1000}, ValueError, "stride has 1000 items"),
    ({"stride": 1.0}, TypeError, "stride must be made of integers"),
    ({"stride": (1, True)}, TypeError, "stride"),
    ({"stride": None}, TypeError, "stride"),
    ({"stride": ((1, 1), 1)}, TypeError, "stride"),
    ({"dilation": (1, -1)}, ValueError, "dilation must be from 1"),
    ({"padding": -1}, ValueError, "padding must be from 0"),
    ({"padding": 0.0}, TypeError, "padding"),
    ({"padding": "full"}, ValueError, "padding must be 'valid', 'same'"),
    ({"padding": [(1, 1, 1), 1]}, ValueError, "padding must hold"),
    ({"groups": 0}, ValueError, "groups must be from 1"),
    ({"groups": 3}, ValueError, f"groups=3 does not divide.*{SHAPES}"),
    ({"groups": True}, TypeError, "groups"),
    ({"channels_last": "no"}, TypeError, "channels_last"),
    ({"channels_last": True}, ValueError, "x has 5 channels"),
    ({"x": X[0, 0]}, ValueError, "x must have 4 axes"),
    ({"x": X.astype(complex)}, TypeError, "x has dtype complex128"),
    ({"x": X.astype(int), "weight": WEIGHT.astype(int)}, TypeError, "would have dtype int64"),
    ({"x": np.ma.array(X)}, TypeError, "masked"),
    ({"weight": WEIGHT[0]}, ValueError, "weight must have 4 axes"),
    ({"weight": WEIGHT[..., :0]}, ValueError, "the kernel is empty"),
    ({"weight": ck.pack_conv(WEIGHT[:, :2], groups=2), "groups": 4}, ValueError, "packed for 2"),
    ({"bias": np.ones(3)}, ValueError, r"bias has shape \(3,\), expected \(4,\)"),
    ({"out": np.zeros((1, 4, 2, 2), "f4")}, ValueError, r"out has shape \(1, 4, 2, 2\)"),
    ({"algo": "pointwise"}, ValueError, "more than one tap; legal: implicit"),
]


@pytest.mark.parametrize(
    ("op", "changes", "error", "message"),
    [
        *((op, *each) for op in (ck.conv2d, ck.conv_transpose2d) for each in SHARED_MISTAKES),
        (ck.conv2d, {"dilation": 3}, ValueError, rf"spans \(7, 7\).*input \(5, 5\).*{SHAPES}"),
        (ck.conv2d, {"groups": 2}, ValueError, f"x has 4 channels, expected groups=2.*{SHAPES}"),
        (ck.conv2d, {"padding": 2**31 - 1}, ValueError, "too large"),
        (ck.conv2d, {"residual": np.ones(4)}, ValueError, r"residual has shape \(4,\)"),
        (ck.conv2d, {"activation": "rleu"}, ValueError, "activation"),
        (ck.conv_transpose2d, {"output_padding": 1}, ValueError, "output_padding 1 must be"),
        (ck.conv_transpose2d, {"padding": 4}, ValueError, "leaves no output"),
        (ck.conv_transpose2d, {"stride": 2**31 - 1}, ValueError, "too large"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_bad_arguments_are_named_and_nothing_is_written(op, changes, error, message):
    out = np.zeros(op(X, WEIGHT).shape, "f4")
    for _ in range(2):  # so that an equal option of the wrong type finds a remembered call
        op(X, WEIGHT, out=out.copy())
    arguments = {"x": X, "weight": WEIGHT, "out": out} | changes
    with pytest.raises(error, match=f"{op.__name__}: .*{message}"):
        op(**arguments)
    assert not arguments["out"].any()


def test_one_pair_of_padding_for_conv1d_gets_a_hint():
    with pytest.raises(ValueError, match=r"one \(before, after\) pair is \[\(1, 2\)\]"):
        ck.conv1d(X[..., 0], WEIGHT[..., 0], padding=(1, 2))


def test_options_may_be_lists_arrays_and_numpy_scalars():
    expected = ck.conv2d(X, WEIGHT, stride=2, padding=1)
    for stride, padding in [([2], np.ones((2, 2), int)), (np.int8(2), [1, (1, 1)])]:
        result = ck.conv2d(X, WEIGHT, stride=stride, padding=padding, channels_last=np.False_)
        assert_within(result, expected)
    assert_within(ck.conv2d(X, WEIGHT, padding="valid"), ck.conv2d(X, WEIGHT))


def test_pack_conv_names_a_bad_weight():
    with pytest.raises(ValueError, match=r"pack_conv: .*3, 4 or 5 axes.*\(3, 3\)"):
        ck.pack_conv(WEIGHT[0, 0])
    with pytest.raises(ValueError, match="pack_conv: groups=3 does not divide"):
        ck.pack_conv(WEIGHT, groups=3)
    with pytest.raises(TypeError, match="pack_conv: weight has dtype int64"):
        ck.pack_conv([[[1]]])


def test_packed_is_a_copy_that_remembers_its_groups_and_pickles_as_its_weights():
    weight = random_values((6, 2, 3, 3), "f4")
    original, packed = weight.copy(), ck.pack_conv(weight, groups=2)
    weight[:] = 0
    expected = ck.conv2d(X, original, groups=2, algo="implicit")
    assert_within(ck.conv2d(X, packed, algo="implicit"), expected)
    pickled = pickle.dumps(packed)
    assert b"cpukernels.ops" not in pickled
    assert len(pickled) < original.nbytes + 500
    for each in (packed, pickle.loads(pickled)):
        assert isinstance(each, ck.Packed)
        assert (each.shape, each.dtype) == (original.shape, original.dtype)
        assert_within(np.asarray(each), original)
        assert_within(ck.conv2d(X, each, algo="implicit"), expected)


def test_a_form_is_built_once_and_goes_with_its_weight():
    packed = ck.pack_conv(WEIGHT)
    held = [packed.nbytes]
    for _ in range(2):
        ck.conv2d(X, packed, algo="implicit")
        held.append(packed.nbytes)
    assert WEIGHT.nbytes == held[0] < held[1] == held[2]
    alive = weakref.ref(packed.weight)
    del packed
    gc.collect()
    assert alive() is None
    for scale in (2, 3):  # a later weight may get the same address
        result = ck.conv2d(X, ck.pack_conv(scale * WEIGHT), algo="implicit")
        assert (result == 36 * scale).all()


def test_operators_pickle_by_their_public_names():
    for op in (ck.conv1d, ck.conv2d, ck.conv3d, ck.conv_transpose2d, ck.pack_conv):
        assert pickle.loads(pickle.dumps(op)) is op
