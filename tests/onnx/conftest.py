import pytest

import planner


@pytest.fixture
def load(tmp_path):
    onnx = pytest.importorskip("onnx")

    def load(model, **options):
        onnx.save(model, tmp_path / "m.onnx", **options)
        return planner.load(tmp_path / "m.onnx")

    return load
