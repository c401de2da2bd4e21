"""ONNX models from their text form."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")


def parsed(text, opset=18, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> {text}')
    for name, shape in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, "f"), name))
    return model
