import random
import tracemalloc

import pytest

import planner
from planner.onnx import read_model
from tests.onnx.models import onnx, parsed


def heads():
    """The target of the reshape is computed with Div, where ONNX's own inference stops."""
    return parsed(
        """g (float[batch, seq, 8] x) => (float[?, ?] y) <int64[1] two = {2}, int64[1] rest = {-1}> {
            h = MatMul(x, w)
            lead = Shape<end = 2>(h)
            width = Shape<start = 2>(h)
            half = Div(width, two)
            target = Concat<axis = 0>(lead, two, half)
            split = Reshape(h, target)
            twice = Concat<axis = 1>(split, split)
            flat = Concat<axis = 0>(rest, half)
            rows = Reshape(twice, flat)
            y = Relu(rows)
        }""",
        w=(8, 16),
    )


def control_flow():
    return parsed(
        """g (float[n, 4] x, bool c) => (float[n, 4] last, float[?, ?, ?] all) <int64 trips = {3}> {
            h = Mul(x, w)
            picked = If(c) <
                then_branch = a () => (float[n, 4] r) { t = Exp(h) r = Sin(t) },
                else_branch = b () => (float[n, 4] r) { r = Neg(x) }>
            last, all = Loop(trips, c, picked) <
                body = l (int64 i, bool go, float[?, ?] s) => (bool on, float[?, ?] u, float[?, ?] v) {
                    on = Identity(go) u = Add(s, h) v = Tanh(u)
                }>
        }""",
        w=(4,),
    )


def test_computed_shapes_keep_their_named_dimensions(load):
    graph = load(heads())
    assert graph.values["split"].shape == ("batch", "seq", 2, 8)
    assert graph.values["twice"].shape == ("batch", "2*seq", 2, 8)
    assert graph.values["y"].shape == ("4*batch*seq", 8)


def test_roles_flops_and_shape_reads(load):
    graph = load(heads())
    assert (graph.inputs, graph.outputs, graph.backward) == (("x",), ("y",), None)
    assert graph.forward[0].flops == "256*batch*seq"
    assert (graph.forward[1].inputs, graph.forward[1].shape_inputs) == ((), ("h",))
    assert graph.values["split"].view_of == "h"


def test_convolution_over_dynamic_sides(load):
    text = "g (float[1, 3, h, h] x) => (float[?, ?, ?, ?] y) { y = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w) }"
    graph = load(parsed(text, w=(8, 3, 3, 3)))
    assert graph.values["y"].shape == (1, 8, "h//2", "h//2")
    assert graph.forward[0].flops == "432*(h//2)*(h//2)"


def test_sum_of_dimensions(load):
    graph = load(parsed("g (float[past, 2] a, float[new, 2] b) => (float[?, 2] y) { y = Concat<axis = 0>(a, b) }"))
    assert graph.values["y"].shape == ("past+new", 2)


def test_awkward_dimension_labels_become_names(load):
    model = parsed("g (float[a, b, ?] x) => (float[?, ?, ?] y) { y = Sin(x) }")
    first, second, _ = model.graph.input[0].type.tensor_type.shape.dim
    first.dim_param, second.dim_param = "batch size", "seq-len"
    assert load(model).values["y"].shape == ("batch_size", "seq_len", "x_2")


def test_differently_named_dimensions_that_must_be_equal_take_the_first_name(load):
    graph = load(parsed("g (float[n, s] x, float[m, t] mask) => (float[?, ?] y) { y = Mul(x, mask) }"))
    assert graph.values["y"].shape == graph.values["mask"].shape == ("n", "s")


def test_stale_shapes_in_the_file_lose_to_inference(load):
    model = parsed("g (float[n, 4] x) => (float[1, 4] y) <float[1, 4] h> { h = Sin(x) y = Cos(h) }")
    assert load(model).values["h"].shape == ("n", 4)


def test_data_dependent_dimension_stays_unknown(load):
    assert load(parsed("g (float[4] x) => (int64[1, ?] y) { y = NonZero(x) }")).values["y"].shape == (1, None)


def test_custom_op_takes_its_stated_shape_and_is_reported(load):
    text = "g (float[n, 4] x) => (float[?, ?] y) <float[n, 6] h> { h = own.Magic(x, w) y = Sin(h) }"
    graph = load(parsed(text, w=(4,)))
    assert graph.values["y"].shape == ("n", 6)
    assert "Magic" in " ".join(planner.plan(graph).notes)


def test_subgraphs_become_blocks(load):
    graph = load(control_flow())
    assert [[op.op for op in block.ops] for block in graph.forward[1].blocks] == [["Exp", "Sin"], ["Neg"]]
    assert graph.forward[1].workspace_bytes == "16*n"
    assert graph.values["all"].shape == (3, "n", 4)


def test_local_functions_are_inlined(load):
    text = """g (float[4] x) => (float[4] y) { y = own.Twice(x) }
        <domain: "own", opset_import: ["": 18]> Twice (a) => (b) { t = Sin(a) b = Sin(t) }"""
    assert [op.op for op in load(parsed(text)).forward] == ["Sin", "Sin"]


def test_pieces_are_fused_only_if_nothing_else_reads_them(load):
    silu = "{ s = Sigmoid(x) y = Mul(s, x) }"
    assert [op.op for op in load(parsed(f"g (float[4] x) => (float[4] y) {silu}")).forward] == ["Swish"]
    assert len(load(parsed(f"g (float[4] x) => (float[4] y, float[4] s) {silu}")).forward) == 2


def test_running_statistics_get_no_gradient(load):
    text = "g (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = BatchNormalization(x, scale, bias, mean, variance) }"
    assert load(parsed(text, scale=3, bias=3, mean=3, variance=3)).meta["frozen"] == ["mean", "variance"]


def big_model():
    return parsed("g (float[1, 2048] x) => (float[1, 2048] y) { y = MatMul(x, w) }", w=(2048, 2048))


def test_weights_in_the_file_are_not_read(load, tmp_path):
    load(big_model())
    tracemalloc.start()
    document = read_model(tmp_path / "m.onnx")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert document["values"]["w"]["shape"] == [2048, 2048]
    assert peak_bytes < 2**20  # of a 16 MiB file


def test_external_weights_may_be_missing(tmp_path):
    onnx.save(big_model(), tmp_path / "m.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").unlink()
    assert planner.plan(planner.load(tmp_path / "m.onnx")).baseline.peak_bytes > 2 * 16 * 2**20


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the file is empty"),
        (b'{"values": {}}', "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (heads().SerializeToString()[:200], "damaged or cut short"),
        (parsed("g (float[4] x) => (float[4] y) { y = Sin(xx) }"), r'node 0 \(Sin\): "xx" is not an input.*"x"\?'),
        (parsed("g (float[4] x) => (float[4] y) { y = Sin(x) y = Cos(x) }"), r'node 1 \(Cos\): "y" is defined twice'),
        (parsed("g (float[4, 3] x) => (float[4] y) { y = MatMul(x, x) }"), r"node 0 \(MatMul\): .*Incompatible dim"),
        (parsed("g (float[4] x) => (float[4] y) { y = Loop(x) }"), "it must have one body, not 0"),
        (parsed("g (float[] x) => (float[4] y) { y = Sin(x) }"), 'input "x" has no shape'),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_bad_file_is_refused_with_its_name_and_cause(content, message, tmp_path):
    (tmp_path / "m.onnx").write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    with pytest.raises(planner.InputError, match=f"m.onnx: .*{message}"):
        planner.load(tmp_path / "m.onnx")


def mutated(content, chance):
    changed = bytearray(content)
    for _ in range(chance.randint(1, 2)):
        changed[chance.randrange(len(changed))] = chance.choice([chance.randrange(256), chance.choice(content)])
    return bytes(changed)


def test_mutated_files_plan_or_raise_only_our_errors(tmp_path):
    chance, outcomes = random.Random(0), []
    for content in [heads().SerializeToString(), control_flow().SerializeToString()] * 150:
        (tmp_path / "m.onnx").write_bytes(mutated(content, chance))
        try:
            outcomes.append(planner.plan(planner.load(tmp_path / "m.onnx")).status)
        except planner.InputError:
            outcomes.append("refused")
    assert 30 < outcomes.count("refused") < 270
