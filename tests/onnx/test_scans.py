import pytest

import planner
from tests.onnx.models import parsed


def scan(attributes, first="5, 2, 3", second="5, 2, 3", opset=18, state="2, 3", lengths=""):
    return parsed(
        f"""g (float[{state}] s, float[{first}] x, float[{second}] z) => (float[] last, float[] all) {{
            last, all = Scan({lengths} s, x, z) <{attributes} body = b (float[] old, float[] p, float[] q)
                => (float[] new, float[] item) {{ both = Mul(p, q) new = Add(old, both) item = Sin(new) }}>
        }}""",
        opset,
    )


TWO = "num_scan_inputs = 2,"


@pytest.mark.parametrize(
    ("model", "stacked"),
    [
        (scan(TWO), (5, 2, 3)),
        (scan(f"{TWO} scan_input_axes = [1, 2],", "2, 5, 3", "2, 3, 5"), (5, 2, 3)),
        (scan(f"{TWO} scan_input_axes = [-1, -3], scan_output_axes = [-1],", "2, 3, 5"), (2, 3, 5)),
        (
            scan(f"{TWO} scan_output_axes = [-2], scan_input_directions = [1, 0], scan_output_directions = [1],"),
            (2, 5, 3),
        ),
        (scan(f"{TWO} scan_input_axes = [1, 0], scan_output_axes = [1],", "2, seq, 3", "t, 2, 3"), (2, "seq", 3)),
    ],
)
def test_scan_slices_and_stacks_along_its_axes(load, model, stacked):
    graph = load(model)
    assert (graph.values["last"].shape, graph.values["both"].shape) == ((2, 3), (2, 3))
    assert graph.values["all"].shape == stacked


def test_scan_of_opset_8_runs_over_a_batch(load):
    graph = load(scan(TWO, "4, 5, 3", "4, 5, 3", 8, "4, 3", '"",'))
    assert [graph.values[name].shape for name in ("last", "all", "both")] == [(4, 3), (4, 5, 3), (3,)]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (scan(""), '"num_scan_inputs" must be a number from 1 to 3'),
        (scan(f"{TWO} scan_input_axes = [0],"), '"scan_input_axes" must list one axis for each of its 2'),
        (scan(f"{TWO} scan_input_axes = [0, 3],"), '"scan_input_axes" has the axis 3, but the value has 3 dimensions'),
        (scan(f"{TWO} scan_output_axes = [-4],"), '"scan_output_axes" has the axis -4'),
        (scan(TWO, "6, 2, 3"), "it scans inputs of different lengths, 6 and 5"),
    ],
)
def test_bad_scan_is_refused_with_its_place(load, model, message):
    with pytest.raises(planner.InputError, match=rf"m.onnx: node 0 \(Scan\): {message}"):
        load(model)
