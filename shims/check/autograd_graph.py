"""The traversal of an autograd graph."""

from __future__ import annotations

from collections.abc import Container

from torch.autograd.graph import Node


def find_reachable_nodes(root: Node, stop_nodes: Container[Node | None] = ()) -> set[Node]:
    """Return the nodes that the backward of `root` reaches, excluding `root`.

    A node in `stop_nodes` is included if it is reached, but the traversal does not continue through it.
    """
    visited: set[Node] = set()
    stack = [root]
    while stack:
        for node, _ in stack.pop().next_functions:
            if node is not None and node not in visited:
                visited.add(node)
                if node not in stop_nodes:
                    stack.append(node)
    return visited
