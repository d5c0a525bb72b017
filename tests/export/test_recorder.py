"""The recorder's graphs and fake results, against eager PyTorch on real tensors."""

from random import Random

import pytest
import torch
from torch.fx import Interpreter
from torch.fx.experimental import symbolic_shapes as shapes

from fedwatt_export import ExportError
from fedwatt_export.fake_mode import MemoisingFakeMode
from fedwatt_export.graph import SymbolicSizes, aten, is_in_place, prune, size_at
from fedwatt_export.tracing.recorder import record

ROWS = 5
TABLE = torch.arange(4.0).view(2, 2)  # a real tensor, which a trace takes as a constant


def fake_batch(tensor, mode=None):
    """Return a fake copy of a tensor, whose first size is symbolic."""
    dims = [shapes.DimDynamic.DUCK] + [shapes.DimDynamic.STATIC] * (tensor.ndim - 1)
    mode = mode or MemoisingFakeMode(SymbolicSizes())
    return mode.from_tensor(tensor, symbolic_context=shapes.StatelessSymbolicContext(dims))


def plain_writes(x):
    y = x * 2
    y += x
    before = y.t() + 1
    y.relu_().pow_(2).add_(x.double())
    return [y, before, y.t()]


def write_seen_through_a_view(x):
    y = x * 2
    row = y[0]
    y += 1
    return [row, y]


def write_through_a_view(x):
    y = x * 2
    y[:, 1].neg_()
    y.split(2, 1)[1].zero_()
    return [y]


def write_seen_through_a_detached_tensor(x):
    y = x * 2
    y.detach().clamp_(min=0)
    return [y + 1]


def view_after_a_transposed_write(x):
    y = x * 2
    y.t()[0].zero_()
    return [y.view(-1), y * TABLE.view(4)]


def change_of_shape(x):
    return [(x * 2).unsqueeze_(1).transpose_(0, 2)]


def write_to_a_constant(x):
    total = torch.tensor([1.0, 2.0, 3.0, 4.0])
    total += x.sum(0)
    return [total]


def arithmetic_on_sizes(x):
    rows = x.shape[0]
    return [
        x.new_ones(rows // 2, 2 * rows + 1) * (rows / 4) * torch.tensor(3.0).mul(2).item(),
        x[: torch.sym_int(rows * 0.7)],
    ]


def two_masks_of_one_shape(x):
    first, second = (x > 0).nonzero(), (x > 1).nonzero()
    return [x.new_ones(first.shape[0]), x.new_ones(second.shape[0])]


# With each function, how many times it must be recorded to remove its writes.
CASES = {plain_writes: 1, write_to_a_constant: 1, arithmetic_on_sizes: 1, two_masks_of_one_shape: 1}
CASES[view_after_a_transposed_write] = 2
CASES |= dict.fromkeys(
    (write_seen_through_a_view, write_through_a_view, write_seen_through_a_detached_tensor, change_of_shape), 2
)


@pytest.mark.parametrize("function", CASES)
def test_a_graph_has_no_writes_and_is_right_at_other_sizes(function, monkeypatch):
    second_traces, functionalize = [], torch.func.functionalize
    monkeypatch.setattr(torch.func, "functionalize", lambda f: second_traces.append(f) or functionalize(f))
    torch.manual_seed(0)
    module = record(function, [fake_batch(torch.randn(ROWS, 4))], {})
    prune(module)
    assert 1 + len(second_traces) == CASES[function]
    assert not any(map(is_in_place, module.graph.nodes))
    for rows in 3, 8:
        x = torch.randn(rows, 4)
        torch.testing.assert_close(list(Interpreter(module).run(x)), function(x))


def test_a_condition_on_the_batch_size_is_recorded():
    x = fake_batch(torch.zeros(ROWS, 4))
    record(lambda x: [x[:40] if x.shape[0] < 20 else x], [x], {})
    rows, guards = x.shape[0].node.expr, [guard.expr for guard in x.fake_mode.shape_env.guards]
    assert [all(guard.subs(rows, size) for guard in guards) for size in (19, 20)] == [True, False]


def random_operand(rng, shape, mode):
    """Return a real tensor that broadcasts to `shape`, and its fake twin. It may be transposed, sliced or expanded."""
    dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.int64])
    is_sliced, others = rng.random() < 0.3, [size if rng.random() < 0.7 else 1 for size in shape[1:]]
    order, is_expanded = rng.sample(range(len(shape)), len(shape)), rng.random() < 0.3

    def arranged(x):
        x = x.permute(order).contiguous().permute([order.index(axis) for axis in range(len(shape))])
        x = x[..., ::2] if is_sliced else x
        return x.expand(-1, *shape[1:]) if is_expanded else x

    real = torch.ones(ROWS, *others[:-1], others[-1] * (2 if is_sliced else 1), dtype=dtype)
    return arranged(real), arranged(fake_batch(real, mode))


def layout(tensor):
    """Return the type, and each size with its stride, which means nothing for a size of 1."""
    pairs = [(size_at(n, ROWS), size_at(stride, ROWS)) for n, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.dtype, [(size, stride if size > 1 else None) for size, stride in pairs]


def test_fake_results_have_the_layouts_of_real_ones():
    rng, mode = Random(0), MemoisingFakeMode(SymbolicSizes())
    for _ in range(40):
        shape = (ROWS, *rng.sample([2, 3, 4], rng.randint(1, 3)))
        (a, fake_a), (b, fake_b) = (random_operand(rng, shape, mode) for _ in range(2))
        calls = [(operator, (a, b), (fake_a, fake_b)) for operator in (aten.mul.Tensor, aten.gt.Tensor)]
        calls += [(aten.add.Tensor, (a, number), (fake_a, number)) for number in (1, 1.0)]
        calls.append((aten.view.default, (a.contiguous(), [-1, a.shape[1]]), (fake_a.contiguous(), [-1, a.shape[1]])))
        for operator, real, fake in calls:
            assert layout(mode.result(operator, fake, {})) == layout(operator(*real)), (operator, *map(layout, (a, b)))


def test_shapes_that_do_not_fit_are_refused_as_in_pytorch():
    x = fake_batch(torch.zeros(ROWS, 4))
    for operator, args in (aten.add.Tensor, (x, x[:, :3])), (aten.view.default, (x, [x.shape[0], 3])):
        with pytest.raises(RuntimeError):
            x.fake_mode.result(operator, args, {})


def test_a_write_to_a_tensor_outside_the_trace_is_refused():
    kept = torch.zeros(4)
    with pytest.raises(ExportError, match="register_buffer"):
        record(lambda x: [x * kept.add_(x.sum(0))], [fake_batch(torch.zeros(ROWS, 4))], {})
