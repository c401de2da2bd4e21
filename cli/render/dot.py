"""A plan for Graphviz: one box for each step, with the saved values as the cut between the two phases."""

from __future__ import annotations

from collections.abc import Iterator

from recompute_planner import Plan, inspect
from recompute_planner.text import base_name, bytes_apart, format_bytes

from ..output import printable

_LONGEST_LINE = 60
_STYLES = {
    "step": 'shape=box, style="filled,rounded", fillcolor=white',
    "rerun": 'shape=box, style="filled,rounded,dashed", fillcolor="#d6eaff", color="#0b62b8"',
    "saved": 'shape=ellipse, style="filled,bold", fillcolor="#ffdcd2", color="#c2340d"',
    "given": 'shape=ellipse, style=filled, fillcolor="#eeeeee", color="#999999"',
}
_CUT_EDGE = 'color="#c2340d", penwidth=2'


def dot_text(plan: Plan) -> str:
    return "\n".join(_Drawing(plan).lines()) + "\n"


def _label(*lines: str) -> str:
    """Graphviz reads backslashes, quotes and HTML entities in a label."""
    shown = (printable(line[:_LONGEST_LINE]) for line in lines if line)
    return '"' + "\\n".join(t.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for t in shown) + '"'


class _Drawing:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.timeline = plan, inspect(plan)
        self.steps, self.turn = plan.schedule.steps, len(plan.schedule.forward)
        saved = set(plan.saved)
        self.saved = {
            (name, first)
            for name, first, last in self.timeline.lifetimes
            if name in saved and first < self.turn <= last
        }
        self.nodes: dict[str, list[str]] = {"forward": [], "backward": [], "": []}
        self.edges: dict[str, None] = {}
        self.latest: dict[str, tuple[str, int, tuple[str, int]]] = {}  # by value: its node, its step and its copy
        self.cut: dict[tuple[str, int], str] = {}

    def lines(self) -> Iterator[str]:
        graph, plan = self.timeline.graph, self.plan
        for name in dict.fromkeys(graph.inputs + graph.parameters + graph.grad_outputs):
            self.latest[name] = (self.value("given", name), -1, (name, -1))
        self.add_steps()
        peaks = f"peak {' to '.join(bytes_apart(plan.baseline.peak_bytes, plan.peak_bytes))}"
        legend = f"red: the cut, {format_bytes(plan.saved_bytes)} saved; dashed blue: recomputed"
        yield "digraph plan {"
        yield f"  graph [label={_label(graph.name, peaks, legend)}, labelloc=t, fontname=Helvetica, newrank=true];"
        yield "  node [fontname=Helvetica, fontsize=11];"
        yield '  edge [fontname=Helvetica, fontsize=9, color="#555555"];'
        for phase in ("forward", "backward"):
            yield f'  subgraph cluster_{phase} {{\n    label={phase}; color="#bbbbbb";'
            yield from (f"    {node}" for node in self.nodes[phase])
            yield "  }"
        yield from (f"  {line}" for line in (*self.nodes[""], *self.edges))
        yield "}"

    def add_steps(self) -> None:
        ran: set[str] = set()
        results = {*self.timeline.graph.outputs, *self.timeline.graph.gradients}
        ops = {op.name: op for op in self.timeline.graph.ops}
        for step, op in enumerate(map(ops.__getitem__, self.steps)):
            label = _label(op.name, base_name(op.op) if base_name(op.op) != op.name else "")
            style = _STYLES["rerun" if op.name in ran else "step"]
            self.nodes["forward" if step < self.turn else "backward"].append(f"s{step} [label={label}, {style}];")
            self.add_reads(step, op.inputs)
            for name in op.outputs:
                base = self.timeline.graph.values[name].view_of
                if name in results and op.name not in ran:
                    self.edges[f"s{step} -> {self.value('given', name)};"] = None
                self.latest[name] = (f"s{step}", step, (name, step) if base is None else self.latest[base][2])
            ran.add(op.name)

    def add_reads(self, step: int, inputs: tuple[str, ...]) -> None:
        for name in dict.fromkeys(inputs):
            node, made_at, copy = self.latest[name]
            if copy in self.saved and made_at < self.turn <= step:
                if copy not in self.cut:
                    self.cut[copy] = self.value("saved", copy[0])
                self.edges[f"{node} -> {self.cut[copy]} [{_CUT_EDGE}];"] = None
                self.edges[f"{self.cut[copy]} -> s{step} [{_CUT_EDGE}];"] = None
            elif made_at < 0:
                self.edges[f"{node} -> s{step};"] = None
            else:
                named = "" if name == self.steps[made_at] else name
                self.edges[f"{node} -> s{step} [label={_label(named, format_bytes(self.timeline.sizes[name]))}];"] = (
                    None
                )

    def value(self, style: str, name: str) -> str:
        node = f"v{len(self.nodes[''])}"
        self.nodes[""].append(
            f"{node} [label={_label(name, format_bytes(self.timeline.sizes[name]))}, {_STYLES[style]}];"
        )
        return node
