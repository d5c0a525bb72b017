"""Orders a step's nodes so that each layer's weights are updated as soon as the backward pass has reached that layer.

Its activations and gradients can then be freed, and they are still in the cache when they are read. In the traced
order, every update would wait until the whole backward pass had ended.

ONNX Runtime does not run nodes in the order of the file. It takes the *leaves*, which are the results that no node
reads, from the last to the first. It computes each by a depth-first search that begins with a node's latest input. So
`schedule` gives a graph the order in which it is meant to run, from which its memory is estimated, and
`order_for_onnx_runtime` gives the order of the file from which ONNX Runtime arrives at that.
"""

from collections.abc import Iterable

from torch.fx import GraphModule, Node

from fedwatt_export.graph import is_static, is_tensor, value_of


def _file_order(module: GraphModule) -> tuple[list[Node], list[Node]]:
    """Return the nodes that others read, and the leaves, each in the order for the file."""
    # For each node, the place of the latest activation or gradient that it depends on. Their size grows with the batch.
    reached: dict[Node, int] = {}
    for place, node in enumerate(module.graph.nodes):
        is_activation = is_tensor(node) and not is_static(*value_of(node).shape)
        reached[node] = place if is_activation else max(map(reached.__getitem__, node.all_input_nodes), default=-1)
    nodes = [node for node in reached if node.op not in ("placeholder", "output")]
    leaves = {node: -reached[node] for node in nodes if all(user.op == "output" for user in node.users)}
    # What depends only on weights comes first. The search then comes to it last, just before it is used.
    inner = sorted((node for node in nodes if node not in leaves), key=lambda node: reached[node] >= 0)
    return inner, sorted(leaves, key=leaves.__getitem__)


def _rearrange(module: GraphModule, nodes: Iterable[Node]) -> None:
    output = module.graph.output_node()
    for node in nodes:
        output.prepend(node)


def order_for_onnx_runtime(module: GraphModule) -> None:
    """Put the nodes in the order for an ONNX file."""
    inner, leaves = _file_order(module)
    _rearrange(module, inner + leaves)


def schedule(module: GraphModule) -> None:
    """Put the nodes in the order in which ONNX Runtime will run them."""
    inner, pending = _file_order(module)
    places, done = {node: place for place, node in enumerate(inner)}, dict[Node, None]()
    while pending:
        missing = [each for each in pending[-1].all_input_nodes if each in places and each not in done]
        if missing:
            pending.append(max(missing, key=places.__getitem__))
        else:
            done[pending.pop()] = None
    _rearrange(module, done)
