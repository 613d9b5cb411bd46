"""The forms in which a stack of weights can be passed."""

import numpy as np

import cpukernels as ck
from cpukernels.testing.memory import guarded

FORMS = {
    "one array": guarded,
    "a list": lambda weights: [guarded(each) for each in weights],
    "packed": lambda weights: [ck.pack_linear(each) for each in weights],
}
ODD_FORMS = {
    "transposed": lambda weights: guarded(weights.mT).mT,
    "every other group": lambda weights: np.repeat(weights, 2, axis=0)[::2],
    "mixed orders": lambda weights: [np.asfortranarray(weights[0]), *weights[1:]],
    "partly packed": lambda weights: (ck.pack_linear(weights[0]), *weights[1:]),
    "other byte order": lambda weights: list(weights.astype(weights.dtype.newbyteorder())),
}
