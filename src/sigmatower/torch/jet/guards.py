"""The checks that keep an operation from giving a plausible wrong number, and their errors."""

from typing import Any

import torch

from sigmatower.backends.torch.op import running_ddp_module
from sigmatower.torch.jet.call import Call
from sigmatower.torch.jet.registry import name_of


def no_rule(operation: Any) -> Exception:
    if isinstance(operation, torch.ScriptMethod | torch.ScriptFunction):
        return NotImplementedError(
            "TorchScript code has no rules; pass the original module or function"
        )
    return NotImplementedError(
        f"{torch.overrides.resolve_name(operation) or name_of(operation)} has no rule for "
        "derivatives; write it with supported operations, or add a rule with sigmatower.torch.rule"
    )


def complex_values(name: str) -> Exception:
    return NotImplementedError(
        f"{name} got complex values; carry the real and imaginary parts as two real tensors"
    )


def plain_target(name: str) -> Exception:
    return RuntimeError(
        f"{name} writes a value that depends on x into a plain tensor, which cannot hold its "
        "derivatives; use the out-of-place form (out = out + u, torch.cat, torch.stack)"
    )


def leaves_torch(name: str) -> Exception:
    return RuntimeError(
        f"{name} would take a value that depends on x out of torch, and drop its derivatives; stay "
        "with torch's operations (torch.where in place of `if`, torch.stack in place of "
        "torch.tensor), or detach() the value first if it is meant as a constant"
    )


def changed_through_detach() -> Exception:
    return RuntimeError(
        "a value that depends on x was changed in place through detach(), which a jet cannot "
        "follow; write y + (new - y).detach(), or clone() the detached tensor first"
    )


def two_calls(name: str) -> Exception:
    return RuntimeError(
        f"{name} got values from two different calls to derivatives; do not keep values that "
        "depend on x between calls, or detach() them. A nested call that uses the outer argument "
        "needs points that are made from it, such as 0 * x + z"
    )


def custom_function(name: str) -> Exception:
    return RuntimeError(
        f"{name} was called inside a custom autograd.Function, whose backward would be skipped; "
        "write its forward as a plain function of torch operations. Checkpointing and a module's "
        "full backward hook are such Functions: checkpoint the whole call, and hook the parameters"
    )


def check_result(name: str, call: Call) -> None:
    """For an operation that has given a jet."""
    if not call.is_open:
        raise RuntimeError(
            f"{name} got a value from a call to derivatives that has ended; detach() what you "
            "keep, and leave out torch.utils.checkpoint, which runs the network again"
        )
    if call.grad_enabled and not torch.is_grad_enabled():
        raise RuntimeError(
            f"{name} was applied to a value that depends on x with gradients switched off, which "
            "would drop them; detach() the value first if it is meant as a constant"
        )
    # With these options it searches the output's autograd graph, and else never averages gradients.
    wrapper = running_ddp_module()
    if wrapper not in (None, call.wrapper) and (
        wrapper.static_graph or wrapper.find_unused_parameters
    ):
        raise RuntimeError(
            "DistributedDataParallel with static_graph or find_unused_parameters cannot run inside "
            "derivatives; drop the option, or wrap a module whose forward calls derivatives"
        )
