"""Fourier transforms of long and awkward lengths, against NumPy."""

import numpy as np
import pytest

from onnx_runtime_check import assert_close, build, node_model


@pytest.mark.parametrize("length", [1, 2, 400, 61 * 14, 67, 4099, 1 << 15, 61 * 45 * 13])
@pytest.mark.parametrize(("dtype", "components", "inverse"), [("f", 1, 0), ("f", 2, 1), ("d", 2, 0)])
def test_transform(any_device, length, dtype, components, inverse):
    x = np.random.default_rng(length).standard_normal((2, length, components)).astype(dtype)
    signal = x.astype(np.float64) @ [1, 1j][:components]
    right = np.fft.rfft(signal) if components == 1 else np.fft.ifft(signal) if inverse else np.fft.fft(signal)
    model, feed = node_model("DFT", [x], dtype, axis=1, inverse=inverse, onesided=components == 1)
    outputs = build(model, any_device).run(feed)
    assert_close(outputs, [np.stack([right.real, right.imag], -1).astype(dtype)], 3e-7 if dtype == "f" else 1e-13)
