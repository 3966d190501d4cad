"""Keras chooses its back end when it is imported, so each has a process of its own."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import sys, keras, numpy as np, sigmatower as st

def trained(gelu, silu, mish):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential([
        keras.Input((2,)), layers.Dense(8, activation=gelu), layers.Dense(8),
        layers.Activation(silu), layers.Dense(8), layers.Lambda(mish), layers.Dense(1),
    ])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    for _ in range(3):
        model.train_on_batch(x, x[:, :1] * x[:, 1:])
    return model

x = np.random.default_rng(0).normal(size=(16, 2)).astype("float32")
ours = trained(st.gelu, st.silu, st.get_activation("mish"))
theirs = trained("gelu", "silu", keras.activations.mish)
for a, b in zip(ours.get_weights(), theirs.get_weights()):
    np.testing.assert_allclose(a, b, atol=1e-5)

model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, activation=st.tanh_act)])
model.save(sys.argv[1])
loaded = keras.saving.load_model(sys.argv[1], custom_objects={"tanh_act": st.tanh_act})
np.testing.assert_array_equal(loaded.predict_on_batch(x), model.predict_on_batch(x))
"""


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_activations_train_as_keras_own_do(backend, tmp_path):
    environment = os.environ | {"KERAS_BACKEND": backend, "KERAS_HOME": str(tmp_path)}
    command = [sys.executable, "-c", PROGRAM, str(tmp_path / "model.keras")]
    subprocess.run(command, check=True, env=environment)
