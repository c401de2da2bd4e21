import inspect

import pytest

import planner
from planner.formats.graph_writer import graph_text

torch = pytest.importorskip("torch")
nn = torch.nn


def loss_of(scores):
    return scores.log_softmax(-1).sum()


class Net(nn.Linear):
    def forward(self, x, prints):
        if prints:
            print("a graph break")
        return loss_of(super().forward(x))


def last_line(function):
    lines, first = inspect.getsourcelines(function)
    return f"test_source_lines.py:{first + len(lines) - 1}"


@pytest.mark.parametrize("prints", [False, True])
def test_ops_of_both_passes_name_the_users_line_and_no_folder(prints, request):
    graph = planner.load(Net(4, 8), (torch.ones(2, 4), prints), static=True)
    sources = {op.op: op.source for op in graph.ops}
    assert sources["aten.addmm"] == sources["aten.mm"] == last_line(Net.forward)
    assert sources["aten._log_softmax"] == sources["aten._log_softmax_backward_data"] == last_line(loss_of)
    assert str(request.path.parent) not in graph_text(graph)


def test_a_model_with_no_code_of_its_own_names_no_line():
    graph = planner.load(nn.LSTM(2, 2), torch.ones(1, 1, 2), static=True)
    assert {op.source for op in graph.ops} == {None}
