import numpy as np
import pytest

import planner
from tests.onnx.models import onnx, parsed

TARGET = np.array([3, -1], np.int64)


def reshaping(place="initializer"):
    """Its target is in raw form, as only such tensors are moved out of the file."""
    making = {"initializer": "", "constant": "target = Constant<value = int64[2] {0, 0}>()"}[place]
    model = parsed(f"g (float[2, 6] x) => (float[?, ?] y) {{ {making} y = Reshape(x, target) }}")
    tensor = model.graph.node[0].attribute[0].t if making else model.graph.initializer.add()
    tensor.CopyFrom(onnx.numpy_helper.from_array(TARGET, "target"))
    return model, tensor


def shape_with(folder, place="initializer", **entries):
    model, tensor = reshaping(place)
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return planner.load(folder / "m.onnx").values["y"].shape


@pytest.mark.parametrize("place", ["initializer", "constant"])
@pytest.mark.parametrize("in_one_file", [True, False])
def test_shape_in_an_external_file_is_read(load, place, in_one_file):
    saving = {"size_threshold": 0, "convert_attribute": True, "all_tensors_to_one_file": in_one_file}
    assert load(reshaping(place)[0], save_as_external_data=True, **saving).values["y"].shape == (3, 4)


def test_only_the_constants_own_bytes_are_read(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "all").write_bytes(b"\xff" * 40 + TARGET.tobytes() + b"\xff" * 99)
    assert shape_with(tmp_path, location="data/all", offset=40) == (3, 4)


@pytest.mark.parametrize("place", ["initializer", "constant"])
@pytest.mark.parametrize("way", ["parent", "absolute", "link", "working folder"])
def test_file_outside_the_models_folder_is_not_read(tmp_path, monkeypatch, caplog, way, place):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "data").write_bytes(TARGET.tobytes())
    (folder / "link").symlink_to(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    location = {"parent": "../data", "absolute": tmp_path / "data", "link": "link", "working folder": "data"}[way]
    assert shape_with(folder, place, location=location) == (None, None)
    assert 'm.onnx: the constant "target" cannot be read from' in caplog.text


@pytest.mark.parametrize("entries", [{"offset": 8}, {"offset": -1}, {"offset": "x"}, {"length": 8}])
def test_damaged_entry_leaves_the_shape_unknown(tmp_path, caplog, entries):
    (tmp_path / "data").write_bytes(TARGET.tobytes())
    assert shape_with(tmp_path, location="data", **entries) == (None, None)
    assert "Shapes that depend on it stay unknown" in caplog.text
