"""Division and search of integers, which are exact and need no float64."""

import onnx
import pytest
import torch

from tests.support.traced import assert_as_in_pytorch


def uses_float64(file):
    graph = onnx.shape_inference.infer_shapes(onnx.load_from_string(file)).graph
    return any(value.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE for value in graph.value_info)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8])
def test_integers_of_any_sign_and_size_are_divided_and_searched_exactly(dtype):
    largest = torch.iinfo(dtype).max
    a = torch.tensor(
        [[7, -7, 6, -6, 0, 7], [largest - 1, largest, largest, -largest + 1, -largest, 1]] * 3, dtype=dtype
    )
    b = torch.tensor([[2, 2, 3, 3, 5, 1], [3, 7, 1, 2, 11, 100]] * 3, dtype=dtype)
    b[2:4] *= -1

    def function(a, b):
        quotients = a // b, a // -4, 50 // b, torch.div(a, b, rounding_mode="trunc"), a % b, a.fmod(b), a % 5
        return *quotients, a.argmax(1), a.argmin(1), a.argmax(-1, keepdim=True), a.argmin(0), a.argmax()[None]

    assert not uses_float64(assert_as_in_pytorch(function, a, b))
