import pytest

import planner
from tests.onnx.models import parsed


def calling(call, *functions):
    return parsed(f"g (float[2, 3] x) => (float[] y) {{ t = {call} y = Sin(t) }}" + "".join(functions))


def function(text, opsets='"": 18, "own": 1'):
    return f'<domain: "own", opset_import: [{opsets}]> {text}'


JOIN = function("Join <along: int = 1> (a) => (b) { b = Concat<axis: int = @along>(a, a) }")
PASSING_ON = function("Outer <axis> (a) => (b) { b = own.Join<along: int = @axis>(a) }")
WITH_ITS_OWN = function("Outer <axis: int = 0> (a) => (b) { b = own.Join<along: int = @axis>(a) }")
AXES_AS_ATTRIBUTE = function("Wrap (a) => (b) { b = Unsqueeze<axes = [0]>(a) }", '"": 11')
IN_A_BRANCH = function(
    """Pick (a) => (b) { c = Constant<value = bool {1}>() b = If(c) <
        then_branch = p () => (float[] r) { r = own.Join(a) }, else_branch = q () => (float[] s) { s = Neg(a) }> }"""
)
OTHER_DOMAIN = function("Flags (a) => (b) { b = ai.onnx.ml.Binarizer(a) }", '"ai.onnx.ml": 1')


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        pytest.param(calling("own.Join(x)", JOIN), (2, 6), id="default"),
        pytest.param(calling("own.Join<along = 0>(x)", JOIN), (4, 3), id="given"),
        pytest.param(calling("own.Outer(x)", PASSING_ON, JOIN), (2, 6), id="inner default"),
        pytest.param(calling("own.Outer<axis = 0>(x)", PASSING_ON, JOIN), (4, 3), id="passed on"),
        pytest.param(calling("own.Outer(x)", JOIN, WITH_ITS_OWN), (4, 3), id="outer default"),
        pytest.param(calling("own.Pick(x)", IN_A_BRANCH, JOIN), (2, 6), id="called in a branch"),
        pytest.param(calling("own.Wrap(x)", AXES_AS_ATTRIBUTE), (1, 2, 3), id="older opset"),
        pytest.param(calling("own.Flags(x)", OTHER_DOMAIN), (2, 3), id="domain that the model lacks"),
        pytest.param(calling("own.Same(x)", function("Same (a) => (a) {}")), (2, 3), id="returns its input"),
    ],
)
def test_local_function_is_inlined_with_its_shapes(load, model, shape):
    graph = load(model)
    assert graph.values["y"].shape == shape
    assert {op.op for op in graph.forward}.isdisjoint(each.name for each in model.functions)


def test_each_call_has_its_own_attributes(load):
    graph = load(calling("own.Outer<axis = 0>(x) u = own.Outer(x) v = own.Join(u)", PASSING_ON, JOIN))
    assert [graph.values[name].shape for name in "tuv"] == [(4, 3), (2, 6), (2, 12)]


DOUBLING = [function(f"F{n} (a) => (b) {{ t = own.F{n + 1}(a) b = own.F{n + 1}(t) }}") for n in range(40)]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (calling("own.F(x)", function("F <k: int = 1> (a) => (b) { b = own.F(a) }")), 'function "F" calls itself'),
        (calling("own.F0(x)", *DOUBLING), "more than the limit of 500,000 ops"),
        (calling("own.Join(x, x)", JOIN), '"Join" takes 1 values and gives 1, but is called with 2 and 1'),
    ],
)
def test_function_that_cannot_be_inlined_is_refused(load, model, message):
    with pytest.raises(planner.InputError, match=f"m.onnx: .*{message}"):
        load(model)


@pytest.mark.parametrize(
    ("call", "opset", "shape", "dtype"),
    [
        ("GreaterOrEqual(scale, x)", 12, ("n", 4, 5, 2), "bool"),
        ("LessOrEqual(x, scale)", 15, ("n", 4, 5, 2), "bool"),
        ("MeanVarianceNormalization(x)", 9, ("n", 4, 5, 2), "float32"),
        ("MeanVarianceNormalization<axes = [1]>(x)", 18, ("n", 4, 5, 2), "float32"),
        ("GroupNormalization<num_groups = 2>(x, scale, scale)", 18, ("n", 4, 5, 2), "float32"),
    ],
)
def test_op_that_has_only_a_function_body_gets_its_shape_and_stays_one_op(load, call, opset, shape, dtype):
    graph = load(
        parsed(f"g (float[n, 4, 5, 2] x) => (float[] y) {{ t = {call} y = Cast<to = 10>(t) }}", opset, scale=2)
    )
    assert (graph.values["t"].shape, graph.values["t"].dtype) == (shape, dtype)
    assert [op.op for op in graph.forward] == [call.partition("(")[0].partition("<")[0], "Cast"]


def test_range_takes_a_list_of_one_as_standard_function_bodies_give_it(load):
    text = """g (float[1] x) => (int64[?] y) <int64 zero = {0}, int64 one = {1}, int64[1] five = {5}>
        { y = Range(zero, five, one) }"""
    assert load(parsed(text)).values["y"].shape == (5,)
