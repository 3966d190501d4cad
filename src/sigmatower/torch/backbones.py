"""Swap the activation modules of a trained model for fresh units, which compute the same."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from sigmatower.core import ActivationSpec
from sigmatower.core import get_activation as get
from sigmatower.dictionary.arguments import whole
from sigmatower.dictionary.tempered import make_swish_spec
from sigmatower.torch.activation import Activation
from sigmatower.torch.jet.call import is_autocasting
from sigmatower.torch.observation import Observer
from sigmatower.torch.units import OMBU

_HOMES = "torch.nn.modules.activation", "transformers.activations"
_NOT_ACTIVATIONS = "MultiheadAttention", "LinearActivation"
_expression = ActivationSpec.from_expression

#: By class name, so that transformers need not be installed.
_BASES: dict[str, str | Callable[[Any], ActivationSpec]] = {
    "CELU": lambda m: get("celu", alpha=m.alpha),
    "ELU": lambda m: get("elu", alpha=m.alpha),
    "GELU": lambda m: get("gelu_tanh" if m.approximate == "tanh" else "gelu"),
    "Hardshrink": lambda m: get("hardshrink", lambd=m.lambd),
    "Hardsigmoid": "hardsigmoid",
    "Hardswish": "hardswish",
    "Hardtanh": lambda m: get("hardtanh", min_val=m.min_val, max_val=m.max_val),
    "LeakyReLU": lambda m: get("leaky_relu", slope=m.negative_slope),
    "LogSigmoid": "logsigmoid",
    "Mish": "mish",
    "PReLU": lambda m: get("prelu", slope=m.weight),
    "ReLU": "relu",
    "ReLU6": "relu6",
    "SELU": "selu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
    "Softplus": lambda m: get("softplus") if m.beta == 1 else get("soft_relu", beta=m.beta),
    "Softshrink": lambda m: get("softshrink", lambd=m.lambd),
    "Softsign": "softsign",
    "Tanh": "tanh",
    "Tanhshrink": "tanhshrink",
    "Threshold": lambda m: get("threshold", threshold=m.threshold, value=m.value),
    "AccurateGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "MishActivation": "mish",
    "NewGELUActivation": "gelu_tanh",
    "PytorchGELUTanh": "gelu_tanh",
    "SiLUActivation": "silu",
    "QuickGELUActivation": lambda m: make_swish_spec(1.702, name="quick_gelu"),
    "ClippedGELUActivation": lambda m: _expression(
        "clipped_gelu", lambda z: get("hardtanh", min_val=m.min, max_val=m.max)(get("gelu")(z))
    ),
    "LaplaceActivation": lambda m: _expression(
        "laplace", lambda z: 0.5 + 0.5 * get("erf")((z - 0.707107) / (0.282095 * math.sqrt(2)))
    ),
    "ReLUSquaredActivation": lambda m: _expression("relu2", lambda z: get("relu")(z) ** 2),
}
_FUNCTIONS = {name.lower() for name in _BASES} | {"leaky_relu", "log_sigmoid", "glu", "rrelu"}
_HOOKS = [name for name in vars(nn.Module()) if "forward" in name or "backward" in name]


@dataclass
class Replacements:
    """What `replace_activations` did, by the names of `model.named_modules()`."""

    replaced: dict[str, OMBU] = field(default_factory=dict)
    #: Why each was left. A function that a module calls is listed as `module.function()`.
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"replaced {len(self.replaced)}, skipped {len(self.skipped)}"]
        for name, unit in self.replaced.items():
            count, axis = unit.num_channels, unit.channel_axis
            channels = f"{count} channels on axis {axis}" if count > 1 else "one shared channel"
            lines.append(f"  replaced {name}: {unit.base.declared.name}, {channels}")
        return "\n".join(lines + [f"  skipped {name}: {why}" for name, why in self.skipped.items()])


class InPlaceOMBU(OMBU):
    """A unit that overwrites its input: the caller of an in-place module may rely on that."""

    def evaluate(self, z: Tensor) -> Any:
        return z.copy_(super().evaluate(z.clone()))


def replace_activations(model: nn.Module, example_input: Any, K: int = 2) -> Replacements:
    """Put a fresh `OMBU` in place of each activation module that the example reaches.

    `example_input` is the model's one argument, a tuple of them, or a mapping of keywords.

    >>> net = nn.Sequential(nn.Linear(2, 8), nn.GELU(), nn.Linear(8, 3), nn.Softmax(-1))
    >>> print(replace_activations(net, torch.zeros(1, 2)))
    replaced 1, skipped 1
      replaced 1: gelu, 8 channels on axis -1
      skipped 3: no entry of the dictionary computes Softmax
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    whole("K", K, 1)
    report, observer = Replacements(), Observer(_FUNCTIONS)
    probes: dict[str, _Probe] = {}
    for path, parent, key, module in _places(model, "", set()):
        try:
            if key in vars(parent):  # a copied nn.TransformerDecoderLayer calls F.relu instead
                raise ValueError("a plain attribute of the same name hides it, so it is never used")
            probes[path] = _Probe(parent, key, module, _base(module), observer)
        except ValueError as reason:
            report.skipped[path] = str(reason)
    if _kind(model):
        report.skipped[""] = "the model is itself the activation; put it in an nn.Sequential"

    _run(model, example_input, list(probes.values()), observer)
    names = {module: name for name, module in model.named_modules()}
    for module, function in observer.calls:
        if module in names and not (_kind(module) or isinstance(module, OMBU | Activation)):
            path = f"{names[module]}.{function}()".lstrip(".")
            report.skipped[path] = "a function is called there, and only a module can be replaced"
    for path, probe in probes.items():
        if probe.obstacle:
            report.skipped[path] = probe.obstacle
        elif probe.seen:
            report.replaced[path] = probe.unit(K)
            setattr(probe.parent, probe.key, report.replaced[path])
        else:
            report.skipped[path] = "the example does not reach it in evaluation mode"
    _keep_units_in_use(model)
    return report


def _kind(module: nn.Module) -> str | None:
    """The name of the activation class that a module is, derives from, or was scripted from."""
    if isinstance(module, torch.jit.ScriptModule):
        return module.original_name if module.original_name in _BASES else None
    names = (c.__name__ for c in type(module).__mro__ if c.__module__ in _HOMES)
    return next((name for name in names if name not in _NOT_ACTIVATIONS), None)


def _places(
    parent: nn.Module, prefix: str, visited: set[nn.Module]
) -> Iterator[tuple[str, nn.Module, str, nn.Module]]:
    """Each attribute that holds an activation. `named_children` would list a shared one once."""
    visited.add(parent)
    for key, child in parent._modules.items():
        if child is None or child in visited or isinstance(child, Activation):
            continue
        if _kind(child):
            yield prefix + key, parent, key, child
        else:
            yield from _places(child, f"{prefix}{key}.", visited)


def _base(module: nn.Module) -> ActivationSpec:
    """The entry that computes what this module does, or a ValueError that says why none does."""
    kind = _kind(module)
    if isinstance(module, torch.jit.ScriptModule):
        raise ValueError("it is compiled by TorchScript")
    if kind not in _BASES:
        raise ValueError(f"no entry of the dictionary computes {kind}")
    defined = getattr(module.forward, "__module__", None)
    if defined not in _HOMES or torch.nn.utils.parametrize.is_parametrized(module):
        raise ValueError(f"it changes the forward or the weights of {kind}")
    base = _BASES[kind]
    spec = get(base) if isinstance(base, str) else base(module)
    if not isinstance(module, nn.PReLU):  # Softplus's threshold, say, makes another function
        z = torch.logspace(-2, 4, 200, dtype=torch.float64, device="cpu")
        z = torch.cat([z, -z])
        if not torch.allclose(spec.forward(z), module.forward(z.clone()), rtol=1e-7, atol=1e-8):
            raise ValueError(f"with its settings, it differs from {spec.name}")
    return spec


class _Probe(nn.Module):
    """Stands in one place during the example, since a module may be shared between places."""

    def __init__(
        self, parent: nn.Module, key: str, old: nn.Module, base: ActivationSpec, observer: Observer
    ) -> None:
        super().__init__()
        vars(self)["parent"] = parent  # not a submodule, which would make a cycle
        self.key, self.old, self.base, self.observer = key, old, base, observer
        #: The (channels, axis) of each call.
        self.seen: set[tuple[int, int]] = set()
        self.factory: dict[str, Any] = {}
        #: A use that a unit could not serve.
        self.obstacle = ""

    parent: nn.Module

    def __getattr__(self, name: str) -> Any:
        if name == "old" or "old" not in self._modules:
            return super().__getattr__(name)
        value = getattr(self.old, name)
        self.obstacle = f"the model reads its `{name}`, which a unit lacks"
        return value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1:
            self.obstacle = "it is called with keywords or several arguments"
            return self.old(*args, **kwargs)
        (z,) = args
        axis = self.observer.axes.get(z)
        self.seen.add((z.shape[axis], axis) if axis else (1, -1))
        own_dtype = z.is_floating_point() and not is_autocasting(z.device)
        self.factory = {"device": z.device, "dtype": z.dtype if own_dtype else None}
        return self.old(z)

    def unit(self, K: int) -> OMBU:
        old = self.old
        channels, axis = min(self.seen) if len(self.seen) == 1 else (1, -1)
        if isinstance(old, nn.PReLU) and old.num_parameters > 1:
            channels, axis = old.num_parameters, 1
        kind = InPlaceOMBU if getattr(old, "inplace", False) else OMBU
        unit = kind(channels, K, self.base, channel_axis=axis, **self.factory)
        # The same dictionaries of hooks, so that their handles still remove them.
        vars(unit).update({name: vars(old)[name] for name in _HOOKS})
        return unit.train(old.training)


def _run(model: nn.Module, example: Any, probes: list[_Probe], observer: Observer) -> None:
    """One pass that leaves the model, its running statistics and the example as they were."""

    def fresh(x: Any) -> Any:
        return x.clone() if isinstance(x, Tensor) else x

    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        for probe in probes:
            undo.callback(setattr, probe.parent, probe.key, probe.old)
            setattr(probe.parent, probe.key, probe)
        undo.enter_context(register_module_forward_pre_hook(observer.enter_module))
        undo.enter_context(register_module_forward_hook(observer.leave_module, always_call=True))
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), observer:
            if isinstance(example, Mapping):
                model(**{key: fresh(value) for key, value in example.items()})
            else:
                model(*map(fresh, example if isinstance(example, tuple) else (example,)))


def _keep_units_in_use(model: nn.Module) -> None:
    """torch's encoder layer would skip its unit in inference, and its decoder layer once copied."""
    for module in model.modules():
        if isinstance(module, nn.TransformerDecoderLayer) and isinstance(module.activation, OMBU):
            vars(module)["activation"] = module.activation  # else __setstate__ puts F.relu there
        if isinstance(module, nn.TransformerEncoderLayer) and isinstance(module.activation, OMBU):
            module.activation_relu_or_gelu = 0
        if isinstance(module, nn.TransformerEncoder):
            units = (isinstance(inner, OMBU) for inner in module.modules())
            module.use_nested_tensor = module.use_nested_tensor and not any(units)
