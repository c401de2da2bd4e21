import json

import pytest

from planner.formats.graph_file import parse_graph
from planner.formats.graph_writer import content_hash, graph_text
from tests.builders import document, op, random_document


def hash_of(y="float32[8, 4]", keys=None, **marks):
    return content_hash(parse_graph(document([op("y = sin x", **marks)], sizes={"y": y}, **keys or {})))


def test_a_written_graph_reads_back_the_same():
    for seed in range(50):
        graph = parse_graph(random_document(seed))
        assert parse_graph(json.loads(graph_text(graph))) == graph


def test_the_hash_ignores_spelling():
    assert hash_of() == hash_of({"dtype": "FP32", "shape": ["8", 4]}, random=False, time_us="1.0", writes=[])
    assert hash_of() == hash_of(keys={"name": "other", "meta": {"note": 1}, "outputs": {"y": ["y"]}})
    assert hash_of(attrs={"scale": [2.0], "axis": 1}) == hash_of(attrs={"axis": 1, "scale": [2]})
    assert hash_of() == hash_of("float32[batch, 4]", {"dims": {"batch": 8}})


@pytest.mark.parametrize("change", [{"y": "float32[4, 8]"}, {"y": "int32[8, 4]"}, {"time_us": 2}, {"random": True}])
def test_the_hash_follows_content(change):
    assert hash_of() != hash_of(**change)


def test_the_hash_ignores_lines_of_code_but_no_other_source():
    assert hash_of() == hash_of(attrs={"source": "train.py:12"})
    assert hash_of(attrs={"dim": 0}) == hash_of(attrs={"dim": 0, "source": "net.py:3"})
    assert hash_of() != hash_of(attrs={"source": "host"})
