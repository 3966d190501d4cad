"""Write docs/operations.md from the rules: python scripts/operations.py"""

import inspect
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

from sigmatower.torch import rules
from sigmatower.torch.jet.registry import NAMESPACES, SECTIONS

PAGE = Path(__file__).parents[1] / "docs" / "operations.md"
OPENING = """\
# Operations in a network

These are the operations that a network passed to [`derivatives`](networks.md) may apply to values
that depend on x. Anything goes for the weights and other plain tensors.

A name stands for the function in `torch`, `torch.nn.functional`, `torch.special` or `torch.linalg`,
the tensor method, Python's operator, the in-place form, and the `torch.nn` module that calls it.
`python scripts/operations.py` writes this page from the rules.
"""


def page() -> str:
    names = defaultdict(set)
    for space in NAMESPACES:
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
