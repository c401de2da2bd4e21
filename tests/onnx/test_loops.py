import pytest

import planner
from tests.onnx.models import onnx, parsed

ENDLESS = 2**63 - 1
ALWAYS = "on = Identity(go)"
ON_DATA = "total = ReduceSum<keepdims = 0>(x) on = Less(total, half)"
UNTIL_FULL = "size = Size(old) most = Constant<value_int = 30>() on = Less(size, most)"
APPEND = "new = Concat<axis = 0>(old, x)"


def until(last):
    return f"last = Constant<value_int = {last}>() on = Less(i, last)"


def loop(trips, condition, change, operands="n, yes", rows="2", stated="?, ?", before=""):
    """It carries a value that starts as `x`, and stacks `x`'s sine."""
    return parsed(
        f"""g (float[{rows}, 3] x) => (float[{stated}] carried, float[?, ?, ?] stacked)
            <int64 n = {{{trips}}}, bool yes = {{1}}, bool no = {{0}}, float half = {{0.5}}, int64[1] zero = {{0}}> {{
            {before}
            carried, stacked = Loop({operands}, x) <body = b (int64 i, bool go, float[?, ?] old)
                => (bool on, float[?, ?] new, float[?, ?] item) {{ {condition} {change} item = Sin(x) }}>
        }}"""
    )


def window(most):
    return f"""longer = Concat<axis = 0>(old, x) most = Constant<value_ints = [{most}]>()
        new = Slice(longer, zero, most, zero)"""


@pytest.mark.parametrize(
    ("model", "carried", "trips"),
    [
        pytest.param(loop(7, ALWAYS, APPEND), (16, 3), 7, id="grows"),
        pytest.param(loop(10**6, ALWAYS, APPEND), (2 * 10**6 + 2, 3), 10**6, id="grows for long"),
        pytest.param(loop(10**9, ALWAYS, "new = Cos(old)"), (2, 3), 10**9, id="stays for long"),
        pytest.param(loop(5, ALWAYS, "new = Concat<axis = 1>(old, old)"), (2, 96), 5, id="doubles"),
        pytest.param(loop(99, ALWAYS, "new = Concat<axis = 1>(old, old)"), (2, None), 99, id="doubles out of range"),
        pytest.param(loop(4, ALWAYS, "new = Transpose(old)"), (2, 3), 4, id="alternates evenly"),
        pytest.param(loop(5, ALWAYS, "new = Transpose(old)"), (3, 2), 5, id="alternates oddly"),
        pytest.param(loop(10**6, ALWAYS, window(9)), (9, 3), 10**6, id="levels off early"),
        pytest.param(loop(10**6, ALWAYS, window(10**5)), (None, 3), 10**6, id="levels off unseen"),
        pytest.param(loop(0, ALWAYS, APPEND), (2, 3), 0, id="no trip"),
        pytest.param(loop(-3, ALWAYS, APPEND), (2, 3), 0, id="negative count"),
        pytest.param(loop(7, ALWAYS, APPEND, "n, no"), (2, 3), 0, id="false at the start"),
        pytest.param(loop(7, until(2), APPEND, 'n, ""'), (16, 3), 7, id="no condition"),
        pytest.param(loop(7, until(2), APPEND), (8, 3), 3, id="ends before its count"),
        pytest.param(loop(0, until(4), APPEND, '"", yes'), (12, 3), 5, id="no count"),
        pytest.param(loop(ENDLESS, until(4), "new = Cos(old)"), (2, 3), 5, id="counter ends it"),
        pytest.param(loop(ENDLESS, until(10**9), APPEND), (None, 3), None, id="counter ends it too late to see"),
        pytest.param(loop(7, ON_DATA, APPEND), (16, 3), 7, id="data may end it"),
        pytest.param(loop(7, ON_DATA, APPEND, stated="6, 3"), (6, 3), 7, id="file knows better than the bound"),
        pytest.param(loop(10**9, ON_DATA, APPEND), (None, 3), None, id="bound says nothing"),
        pytest.param(loop(2**31 - 1, ON_DATA, "new = Cos(old)"), (2, 3), None, id="only data ends it"),
        pytest.param(loop(ENDLESS, ALWAYS, APPEND), (None, 3), None, id="nothing ends it"),
    ],
)
def test_loop_gives_the_sizes_after_its_last_trip(load, model, carried, trips):
    graph = load(model)
    assert graph.values["carried"].shape == carried
    assert graph.values["stacked"].shape == (trips, 2, 3)


def test_trip_count_may_be_a_named_dimension(load):
    before = "rows = Shape<end = 1>(x) count = Squeeze(rows) first = Constant<value_ints = [1]>()"
    before += " row = Slice(x, zero, first, zero)"
    graph = load(loop(0, ALWAYS, "new = Concat<axis = 0>(old, row)", "count, yes", "seq", before=before))
    assert graph.values["carried"].shape == ("2*seq", 3)
    assert graph.values["stacked"].shape == ("seq", "seq", 3)


def test_loop_may_end_on_the_size_of_what_it_carries(load):
    assert load(loop(ENDLESS, UNTIL_FULL, APPEND)).values["carried"].shape == (12, 3)


@pytest.mark.parametrize(("condition", "rows"), [(UNTIL_FULL, 12), (ON_DATA, None)])
def test_shapes_of_the_first_trip_that_a_body_states_do_not_hide_growth(load, condition, rows):
    model = loop(ENDLESS, condition, APPEND)
    body = model.graph.node[0].attribute[0].g
    body.input[2].type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [2, 3]))
    body.output[1].type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [4, 3]))
    assert load(model).values["carried"].shape == (rows, 3)


def test_body_is_sized_for_its_largest_trip(load):
    change = "count = Unsqueeze(i, zero) head = Slice(x, zero, count, zero) temporary = Exp(head) new = Cos(old)"
    graph = load(loop(6, ALWAYS, change, rows="8"))
    assert graph.values["temporary"].shape == (5, 3)


def nested(depth, trips):
    change = "new0 = Concat<axis = 0>(old0, x)"
    for at in range(depth):
        body = f"""b (int64 i{at}, bool go{at}, float[?, ?] old{at}) => (bool on{at}, float[?, ?] new{at})
            {{ on{at} = Identity(go{at}) {change} }}"""
        change = f"new{at + 1} = Loop(n, yes, old{at + 1}) <body = {body}>"
    return parsed(
        f"""g (float[2, 3] x) => (float[?, ?] new{depth}) <int64 n = {{{trips}}}, bool yes = {{1}}>
        {{ old{depth} = Sin(x) {change} }}"""
    )


def test_nested_loops_multiply(load):
    assert load(nested(3, 4)).values["new3"].shape == (2 + 2 * 4**3, 3)


def test_nesting_too_deep_to_follow_leaves_growth_unknown(load):
    assert load(nested(16, 9)).values["new16"].shape[0] is None


def test_branch_that_is_not_taken_need_not_fit_the_shapes(load):
    text = """g (float[2, 3] x) => (float[?, ?] y) <bool no = {0}> { y = If(no) <
        then_branch = a () => (float[?, ?] r) { r = MatMul(x, x) },
        else_branch = b () => (float[?, ?] r) { r = Transpose(x) }> }"""
    assert load(parsed(text)).values["y"].shape == (3, 2)


def test_body_with_other_inputs_than_its_loop_is_refused(load):
    with pytest.raises(planner.InputError, match=r"m.onnx: node 0 \(Loop\): its body must take 4 values"):
        load(loop(3, ALWAYS, APPEND, "n, yes, x"))
