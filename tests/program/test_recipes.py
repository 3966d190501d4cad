import contextlib
import gc
import io
import pickle
import random
import re
import weakref
import zipfile

import pytest
import torch

import sigmatower as st
import sigmatower.torch  # for its recipes
from sigmatower.backends.torch import aten, launch, steps
from sigmatower.kernels.chain import Chain
from sigmatower.kernels.cpu.fusion import profile
from sigmatower.program.programs import Program, derivative
from sigmatower.program.recipes import BadKeyError, build
from tests.kernels.chain_samples import assert_near, random_arrays, random_chain, run_fused

SERIAL = (
    "(('operand', (), (0, 0)), ('constant', (), -1.5), ('mul', (1, 0), None), "
    "('call', (2,), (sigmoid, 0)), ('less', (0, 1), None), ('select', (4, 3, 0), None))"
)
EXPRESSION = f"expression('f', {SERIAL})"
SOUND = [
    "tower(huber, 1)",
    "jvp(vjp(derivative(unit(tanh, 2), 1), (0, 2), (0,)), (1,))",
    "partial(derivative(biased(window(softplus), 1), 0), 1)",
    "derivative(riccati_order((1.0, 0.0, -1.0), 2), 0)",
    f"tower({EXPRESSION}, 1)",
    "components(carried(algebra(3, 2, ((2, 1, 1, 2, 0),), (1,)), (('operand', (), (0, 0)), "
    "('call', (0,), (tanh, 0))), (((0,), (1, 2)),), (0, 2), (0, 1, 2)), (0, 2))",
    "restacking((0, 2), ((1, 1), None, (0, 0)))",
    "lifted(algebra(4, 2, ((3, 1, 1, 2, None), (3, 2, 2, 2, None)), (1, 2)), (('operand', (), "
    "(0, 0)), ('operand', (), (2, 0)), ('add', (0, 1), None), ('call', (2,), (tanh, 0))), "
    "(0, 2, 0), ((0, 1),))",
]


@pytest.mark.parametrize(
    "key",
    [
        *["", "(", "3", "inf", "'tanh'", "tanh.key", "tanh()", "[tanh]", "-" * 9999 + "1", "\0"],
        *["derivative(tanh)", "derivative(tanh, n=1)", "derivative(1, tanh)", "tower(tanh, 1.0)"],
        *["tower(tanh, -1)", "derivative(tanh, -2)", "tower(tanh, 1000000000)"],
        *[f"vjp(tower(tanh, 1), {rest})" for rest in ("(1,), (0,)", "(-1,), (0,)", "(), (0,)")],
        *["jvp(tower(tanh, 1), (0, 0))", "partial(tower(tanh, 1), 1)", "vjp(tanh, (0,), (0,))"],
        EXPRESSION.replace("(0, 0)", "(7, 0)"),
        EXPRESSION.replace("(0, 0)", "(0, -1)"),
        EXPRESSION.replace("(1, 0)", "(1, 5)"),
        EXPRESSION.replace("(1, 0)", "(1, -1)"),
        EXPRESSION.replace("(4, 3, 0)", "(3, 4, 0)"),
        EXPRESSION.replace("sigmoid", "huber"),
        SOUND[-1].replace("(2, 0))", "(2, 900))"),
        SOUND[-1].replace("(2, 0))", "(3, 0))"),
        SOUND[-1].replace("'add'", "'save'"),
    ],
    ids=lambda key: repr(key[:30]),
)
def test_a_damaged_key_is_refused_every_time(key):
    for _ in range(2):
        with pytest.raises(BadKeyError, match=r"cannot build .* damaged"):
            build(key)


def test_a_damaged_pickle_or_export_is_refused():
    spec = st.ActivationSpec.from_expression("f", lambda z: z * st.sigmoid(z))
    with pytest.raises(BadKeyError, match="variable other than z"):
        pickle.loads(pickle.dumps(spec).replace(b"(0, 0)", b"(0, 9)"))

    class Model(torch.nn.Module):
        def forward(self, z):
            return st.tanh_act(z)

    torch.export.save(torch.export.export(Model(), (torch.ones(3),)), file := io.BytesIO())
    with zipfile.ZipFile(file) as sound, zipfile.ZipFile(edited := io.BytesIO(), "w") as damaged:
        for name in sound.namelist():
            damaged.writestr(name, sound.read(name).replace(b"(tanh, 0)", b"(huber, 0)"))
    with pytest.raises(BadKeyError, match="takes 2 operands, not 1"):
        torch.export.load(io.BytesIO(edited.getvalue())).module()(torch.ones(3))


def mutated(key, pick):
    tokens = re.findall(r"'[^']*'|[\w.]+|\S", key)
    words = re.findall(r"'[^']*'|[a-zN]\w+", " ".join(SOUND))
    numbers = ["-1", "0", "1", "2", "3", "5", "99999999999", "1e400", "nan", "()", "None", "True"]
    for _ in range(pick.choice([1, 1, 2])):
        at = pick.randrange(len(tokens))
        if tokens[at][0].isdigit():
            tokens[at] = pick.choice(numbers)
        else:
            tokens[at : at + pick.randint(0, 2)] = [pick.choice([*words, *numbers, *"(),- "])]
    return "".join(tokens)


def test_any_mutated_key_is_refused_or_runs_as_the_portable_path_does():
    pick, programs = random.Random(0), set()
    for _ in range(4000):
        try:
            programs.add(build(mutated(pick.choice(SOUND), pick), Program))
        except (BadKeyError, NotImplementedError):
            continue
    assert len(programs) > 40
    torch.manual_seed(0)
    for program in pick.sample(sorted(programs, key=repr), 30):
        arrays = [torch.rand((int(n), 19) if n else 19).double() + 0.5 for n in program.sizes]
        results = (run(program.key, arrays) for run in (launch.on_cpu, aten.as_aten))
        torch.testing.assert_close(*results, equal_nan=True)


def test_any_mutated_chain_is_refused_or_runs_fused_as_it_does_in_steps():
    pick, found = random.Random(0), set()
    sound = [random_chain(seed)[0] for seed in range(8)]
    for _ in range(1500):
        with contextlib.suppress(BadKeyError):
            found.add(build(mutated(pick.choice(sound).key, pick), Chain))
    small = [c for c in found.difference(sound) if not profile(c).obstacle(19)]
    for chain in pick.sample(sorted(small, key=repr), 10):
        arrays = random_arrays(chain, 19)
        assert_near(run_fused(chain, arrays, 19), steps.whole(chain, arrays, 19), chain)


def test_an_object_is_the_only_one_while_it_is_held_and_is_then_let_go():
    def made(number):
        return derivative(st.ActivationSpec.from_expression("f", lambda z: z + number).formula, 0)

    held, dropped = made(0.125), weakref.ref(made(0.375))
    for number in range(1, 300):
        made(number)
    gc.collect()
    assert dropped() is None and build(held.key) is held is made(0.125)
