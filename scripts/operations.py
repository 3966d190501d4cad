"""Write docs/operations.md from the rules: python scripts/operations.py"""

import inspect
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

import torch

from sigmatower.torch import rules
from sigmatower.torch.jet.registry import NAMESPACES, SECTIONS

PAGE = Path(__file__).parents[1] / "docs" / "operations.md"
OPENING = """\
# Operations in a network

To find out whether a network can go through [`derivatives`](networks.md), try it. An operation
that cannot be differentiated raises an error with its name, and never gives a wrong number.

```python
import torch
from sigmatower.torch import laplacian

cell = torch.nn.GRUCell(2, 8)
x = torch.rand(100, 2)
assert laplacian(cell, x).shape == (100, 8)
```

Only operations on values that depend on x matter. Anything goes for the weights and other plain
tensors.

The operations listed below have a *rule*, which says how they act on derivatives. A name stands for
the function in `torch`, `torch.nn.functional`, `torch.special` or `torch.linalg`, the tensor
method, Python's operator, the in-place form, and the `torch.nn` module that calls it.

Most others work through their *decomposition*, which is torch's own way of writing them in smaller
operations. Among them are `grid_sample`, the recurrent layers and cells, the pooling layers, the
other losses, `meshgrid`, `trapezoid`, `cumulative_trapezoid`, `kron` and the matrix norms. If a
decomposition chooses between branches by a comparison, derivatives past the first need
`almost_everywhere=True`.

Complex values, and so the Fourier transforms, are not supported. Nor are the LU and QR
factorisations, `pinv`, `lstsq`, `eig`, `scatter_reduce` and `index_reduce`.

`python scripts/opinfo.py` runs torch's own samples of each operation through `derivatives`, and
prints which ones work. `python scripts/operations.py` writes this page from the rules.
"""


def page() -> str:
    names = defaultdict(set)
    for space in (*NAMESPACES, torch.ops.aten):
        for name, operation in inspect.getmembers_static(space):
            if callable(operation) or inspect.isdatadescriptor(operation):
                private = name.startswith("_") and name not in ("__getitem__", "__setitem__")
                if operation in SECTIONS and not private:
                    names[SECTIONS[operation]].add(name)
    sections = [OPENING]
    for module in sorted(name for name in names if name.startswith(rules.__name__)):
        title = module.rpartition(".")[2].capitalize()
        summary = " ".join(inspect.getdoc(sys.modules[module]).partition("\n\n")[0].split())
        listed = ", ".join(f"`{name}`" for name in sorted(names[module], key=str.swapcase))
        paragraphs = (textwrap.fill(text, 100) for text in (summary, listed))
        sections.append("\n\n".join([f"## {title}", *paragraphs]) + "\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
