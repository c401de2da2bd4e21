from math import prod

import pytest

import planner
from planner.cost.devices import Device, parse_device
from planner.cost.times import estimate_time_us
from planner.ir.graph import Op, Value
from tests.builders import document

ONE_FLOP_A_MICROSECOND = Device("flops", 1e6, 1e6, 1e30)
ONE_BYTE_A_MICROSECOND = Device("bytes", 1e30, 1e30, 1e6)


def time_us(device, op_type, inputs, outputs, flops=None, dtype="int8", view=False):
    values = {f"in{i}": Value(shape, dtype) for i, shape in enumerate(inputs)}
    made = {f"out{i}": Value(shape, dtype, "in0" if view else None) for i, shape in enumerate(outputs)}
    op = Op("op", op_type, tuple(values), tuple(made))
    values |= made
    sizes = {name: prod(value.shape) for name, value in values.items()}
    return pytest.approx(estimate_time_us(op, flops, values, sizes, lambda name: values[name].shape, device))


@pytest.mark.parametrize(
    ("op_type", "inputs", "outputs", "products"),
    [
        ("matmul", [(2, 3), (3, 5)], [(2, 5)], 30),
        ("Gemm", [(2, 3), (5, 3), (5,)], [(2, 5)], 30),
        ("aten.addmm", [(5,), (2, 3), (3, 5)], [(2, 5)], 30),
        ("linear", [(7, 2, 3), (5, 3)], [(7, 2, 5)], 210),
        ("dot_general", [(7, 2, 3), (7, 2, 5)], [(3, 5)], 210),
        ("aten._grouped_mm", [(16, 3), (8, 3, 5), (8,)], [(16, 5)], 240),
        ("aten._grouped_mm", [(3, 16), (16, 5), (8,)], [(8, 3, 5)], 240),
        ("mv", [(2, 3), (3,)], [(2,)], 6),
        ("matmul_grad", [(2, 3), (3, 5), (2, 5)], [(2, 3), (3, 5)], 60),
        ("matmul_grad", [(2, 5), (3, 5)], [(2, 3)], 30),
        ("conv2d", [(2, 3, 8, 8), (5, 3, 3, 3)], [(2, 5, 4, 4)], 2 * 16 * 135),
        ("conv_general_dilated", [(2, 8, 8, 4), (3, 3, 4, 5)], [(2, 4, 4, 5)], 2 * 16 * 180),
        ("conv2d_transpose", [(2, 5, 4, 4), (5, 3, 3, 3)], [(2, 3, 8, 8)], 2 * 16 * 135),
        ("conv2d_grad", [(2, 3, 8, 8), (5, 3, 3, 3), (2, 5, 4, 4)], [(2, 3, 8, 8), (5, 3, 3, 3)], 2 * 2 * 16 * 135),
        ("sdpa", [(2, 3, 10, 4), (2, 3, 7, 4), (2, 3, 7, 4)], [(2, 3, 10, 4)], 2 * 240 * 7),
        ("flash_attn", [(2, 10, 3, 4), (2, 7, 3, 4), (2, 7, 3, 4)], [(2, 10, 3, 4)], 2 * 240 * 7),
    ],
)
def test_flops_from_shapes(op_type, inputs, outputs, products):
    assert time_us(ONE_FLOP_A_MICROSECOND, op_type, inputs, outputs) == 2 * products


@pytest.mark.parametrize(
    ("op_type", "inputs", "moved"),
    [("add", [(10,), (10,)], 30), ("zeros_like", [(10,)], 10), ("embedding", [(1000, 5), (2,)], 20)],
)
def test_bytes_moved(op_type, inputs, moved):
    assert time_us(ONE_BYTE_A_MICROSECOND, op_type, inputs, [(10,)]) == moved


def test_view_is_free():
    assert time_us(ONE_BYTE_A_MICROSECOND, "reshape", [(10,)], [(2, 5)], view=True) == 0


def product_us(card, dtype, columns=4096):
    return time_us(parse_device(card), "mm", [(8192, 8192), (8192, columns)], [(8192, columns)], dtype=dtype).expected


@pytest.mark.parametrize(
    ("card", "dtype", "teraflops"),
    [("a100", "bfloat16", 0.7 * 312), ("a100", "float32", 0.86 * 19.5), ("a100+tf32", "float32", 0.7 * 156)],
)
def test_large_product_runs_at_the_achieved_rate_of_its_type(card, dtype, teraflops):
    assert product_us(card, dtype) == pytest.approx(2 * 8192**2 * 4096 / teraflops / 1e6, rel=0.01)


def test_misaligned_rows_slow_only_tensor_cores():
    assert product_us("a100", "bfloat16", 4097) > 2 * product_us("a100", "bfloat16")
    assert product_us("a100", "float32", 4097) == pytest.approx(product_us("a100", "float32"), rel=0.001)


def test_tiny_op_costs_a_kernel_launch():
    assert time_us(parse_device("a100"), "add", [(1,)], [(1,)]).expected == pytest.approx(2, abs=0.001)


@pytest.mark.parametrize(("card", "like"), [("t4", "float32"), ("v100", "float32"), ("a100", "float16")])
def test_bfloat16_runs_at_the_float32_rate_on_a_card_without_it(card, like):
    def product_us(dtype):
        graph = planner.load(document(["y = matmul x w"], sizes=dict.fromkeys("xwy", f"{dtype}[8192, 8192]")))
        return planner.inspect(graph, device=card).times_us["y"]

    assert product_us("bfloat16") == pytest.approx(product_us(like), rel=0.01)
