import jax
import jax.numpy as jnp
import pytest
import torch

import sigmatower as st
import sigmatower.jax as sj
import sigmatower.torch as stt
from tests.jax.checker import check, close, normal

PLAIN = st.ActivationSpec("cubed", lambda z: z**3, lambda z: 3 * z**2)
SWISH = st.ActivationSpec.from_expression("swish", lambda z: z * st.sigmoid(2 * z))
LAYERS = {
    "activation": lambda m, **o: m.Activation("softabs", True, **o),
    "unit": lambda m, **o: m.OMBU(3, 3, "gelu", learnable_signs=True, **o),
    "learned base": lambda m, **o: m.OMBU(3, 2, m.Activation("huber", True, **o), **o),
    "first axis": lambda m, **o: m.OMBU(4, 2, "tanh", channel_axis=0, **o),
    "plain base": lambda m, **o: m.OMBU(3, 2, PLAIN, **o),
    "derivative": lambda m, **o: m.OperatorBlock("derivative", "silu", 3, derivative_order=3, **o),
    "plain slope": lambda m, **o: m.OperatorBlock("grad", PLAIN, 3, **o),
    "band": lambda m, **o: m.OperatorBlock("band", "sigmoid", 3, init_delta=2.0, **o),
    "integral": lambda m, **o: m.OperatorBlock("integral", "gaussian", 3, **o),
}


@pytest.mark.parametrize("name", LAYERS)
def test_values_and_gradients_are_torchs(name):
    ours, theirs, z = LAYERS[name](sj), LAYERS[name](stt, dtype=torch.float64), normal(4, 3)
    weights = dict(theirs.named_parameters())
    close(ours.init(), {key: w.detach().numpy() for key, w in weights.items()}, 0)
    for w in weights.values():
        w.data += torch.tensor(abs(normal(*w.shape))) / 4
    state = {key: w.numpy() for key, w in theirs.state_dict().items()}
    y = theirs(torch.tensor(z))
    y.sin().sum().backward()
    close(ours(state, z), y.detach().numpy(), 1e-13)
    found = jax.jit(jax.grad(lambda state: jnp.sin(ours(state, z)).sum()))(state)
    close({key: found[key] for key in weights}, {k: w.grad.numpy() for k, w in weights.items()})


def test_a_stencil_holds_in_float32_while_it_trains():
    with jax.enable_x64(False):
        unit, z = sj.OMBU(1, K=5, base="tanh", init_delta=0.01), jnp.array([-1.0])
        assert unit(unit.init(), z) == pytest.approx(-0.665, abs=0.002)
        slope = jax.grad(lambda p: unit(p, z).sum())

        def step(_, p):
            return jax.tree.map(lambda w, g: 0.9999 * w - 1e-5 * g, p, slope(p))

        moved = jax.lax.fori_loop(0, 2000, step, unit.init())
        assert abs(moved["biases"].mean()) > 0.01
        assert unit(moved, z) == pytest.approx(unit.analytic_derivative(moved, z).item(), abs=0.005)


def test_a_unit_inside_derivatives():
    unit = sj.OMBU(3, 2, "tanh", learnable_signs=True)
    weights = {"unit": {"biases": normal(3, 2), "signs": normal(3, 2, seed=1)}, "w": normal(2, 3)}

    def by_hand(w, p):
        return (w["unit"]["signs"] * jnp.tanh((p @ w["w"])[:, None] + w["unit"]["biases"])).sum(1)

    check(lambda w, p: unit(w["unit"], p @ w["w"]), weights, reference=by_hand)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sj.OMBU(3)({}, normal(3)), ValueError, r"parameters \['biases'\]"),
        (lambda: sj.OMBU(3)(normal(3), {}), TypeError, r"init\(\) first"),
        (lambda: sj.OMBU(3)(sj.OMBU(3, 4).init(), normal(3)), ValueError, r"shape \(3, 2\)"),
        (lambda: sj.OMBU(3)(sj.OMBU(3).init(), normal(4)), ValueError, "3 channels"),
        (lambda: sj.OMBU(3, dtype=int), TypeError, "floating-point"),
        (lambda: sj.OMBU(3, base=PLAIN, init_delta=0.1), NotImplementedError, "from_expression"),
        (lambda: sj.OperatorBlock("integral", SWISH), NotImplementedError, "swish has none"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
