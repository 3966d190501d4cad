"""Operations that would give a plausible wrong number, and raise with a way out."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from sigmatower.torch.jet.guards import leaves_torch
from sigmatower.torch.jet.registry import Section, name_of

rule = Section(__name__)


def random_error(name: str) -> Exception:
    return NotImplementedError(
        f"{name} draws random numbers, so the network is no function of x; call eval() on it, or "
        "draw the noise from a plain tensor and use it as a constant"
    )


def _needs_autograd(name: str) -> Exception:
    return RuntimeError(
        f"{name} needs an autograd graph inside the network, and `derivatives` builds none in x; "
        "nest a call to derivatives, and put hooks on the parameters. register_backward_hook "
        "on a module needs that graph too"
    )


def _refuse(error: Callable[[str], Exception], *operations: Any) -> None:
    for operation in operations:
        name = operation if isinstance(operation, str) else name_of(operation)

        def refuse(*args: Any, _name: str = name, **kwargs: Any) -> NoReturn:
            raise error(_name)

        rule(operation)(refuse)


_refuse(leaves_torch, "numpy", "item", "tolist", "data", "data_ptr", "array", "dlpack")
_refuse(leaves_torch, Tensor.__float__, Tensor.__int__, Tensor.__bool__, Tensor.__complex__)
_refuse(lambda name: leaves_torch("from_dlpack"), "dlpack_device")
_refuse(_needs_autograd, torch.autograd.backward, "backward", "grad")
_refuse(_needs_autograd, "register_hook", "retain_grad", "grad_fn")
_refuse(random_error, "bernoulli", "binomial", "multinomial", "normal", "poisson")
_refuse(random_error, "normal_", "uniform_", "bernoulli_", "exponential_", "random_")
