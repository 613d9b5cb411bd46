from functools import partial

import numpy as np
import onnxruntime

from benchmarks.models.hub import model_file
from benchmarks.models.minilm import ONNX, MiniLM, embed_with_onnx
from cpukernels.bench.measure.case import OURS, Case


def test_minilm(compare):
    """From tokens to embeddings. No token is padding, which our attention would skip."""

    def prepare(threads):
        tokens = np.random.default_rng(0).integers(1000, 30000, (16, 128))
        real, options = np.ones(tokens.shape, bool), onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(model_file(*ONNX), options)
        theirs = partial(embed_with_onnx, session, tokens, real)
        return {OURS: partial(MiniLM().embed, tokens, real), "onnxruntime": theirs}

    each_token = 6 * (2 * 12 * 384**2 + 4 * 128 * 384)  # six layers' products and attention
    compare(Case("MiniLM, end to end", "16 texts of 128 tokens", prepare, 16 * 128 * each_token))
