// The kernel as Python sees it; ../_kernel.pyi describes each call.
#include <pybind11/functional.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "anneal.h"
#include "greedy.h"
#include "max_flow.h"

namespace py = pybind11;
using namespace kernel;
using namespace pybind11::literals;

namespace {

using Stop = std::function<bool()>;

// A schedule that stays on this side, since a long one is slow to pass back and forth.
struct Draft {
  Ids ops;
  Bytes peak_bytes;
  double added_us;
  std::int64_t work;
};

Graph make_graph(const std::vector<double>& times, const std::vector<Bytes>& workspace, const std::vector<Ids>& reads,
                 const std::vector<bool>& runs_once, const std::vector<std::pair<int, int>>& deadlines,
                 const std::vector<Bytes>& sizes, const Ids& producers, const Ids& kept, const Ids& never_saved,
                 int turn, Bytes resident) {
  Graph graph{std::vector<Op>(times.size()), std::vector<Storage>(sizes.size()), turn, resident, !never_saved.empty()};
  for (std::size_t index = 0; index < times.size(); ++index) {
    Op& op = graph.ops[index];
    op.time = times[index], op.workspace = workspace.at(index), op.reads = reads.at(index);
    op.runs_once = runs_once.at(index);
  }
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    graph.storages[index] = {sizes[index], producers.at(index)};
    graph.ops.at(producers[index]).makes.push_back(static_cast<int>(index));
    graph.ops[producers[index]].allocates += sizes[index];
  }
  for (auto [reader, writer] : deadlines) {
    graph.ops.at(reader).deadlines.push_back(writer);
    graph.ops.at(writer).awaits.push_back(reader);
  }
  for (int storage : kept) graph.storages.at(storage).kept = true;
  for (int storage : never_saved) graph.storages.at(storage).never_saved = true;
  return graph;
}

template <class Edit>
Draft edited(const Graph& graph, const Ids& ops, std::int64_t work, const Stop& should_stop, Edit edit) {
  py::gil_scoped_release unlocked;
  Meter meter(work, [&] { return should_stop(); });
  Timeline timeline(graph, ops, meter);
  edit(timeline);
  return {timeline.ops(), timeline.peak(), timeline.added_time(), meter.spent()};
}

Draft measure(const Graph& graph, const Ids& ops) {
  return edited(graph, ops, 0, {}, [](Timeline&) {});
}

std::vector<Bytes> live_bytes(const Graph& graph, const Draft& draft) {
  std::vector<Bytes> live;
  edited(graph, draft.ops, 0, {}, [&](Timeline& timeline) {
    for (int run = 0; run < timeline.size(); ++run) live.push_back(timeline.live_at(run));
  });
  return live;
}

Draft fit(const Graph& graph, const Draft& start, Bytes budget, double price, double elsewhere, double foresight,
          int most_runs, std::uint64_t seed, std::int64_t work, const Stop& should_stop) {
  return edited(graph, start.ops, work, should_stop, [&](Timeline& timeline) {
    Greedy(timeline, seed).fit(budget, {price, elsewhere, foresight, most_runs});
  });
}

Draft trim(const Graph& graph, const Draft& start, Bytes budget, std::uint64_t seed, std::int64_t work,
           const Stop& should_stop) {
  return edited(graph, start.ops, work, should_stop, [&](Timeline& timeline) { Greedy(timeline, seed).trim(budget); });
}

Draft postpone_reruns(const Graph& graph, const Draft& start) {
  return edited(graph, start.ops, 0, {}, [](Timeline& timeline) { Greedy(timeline).postpone_reruns(); });
}

Draft anneal(const Graph& graph, const Draft& start, Bytes budget, double price, double hottest, double good_enough,
             bool may_rerun, Bytes descent, double most_time, double strictness, std::uint64_t seed, std::int64_t work,
             const Stop& should_stop) {
  const Annealing how{budget, price, hottest, good_enough, may_rerun, descent, most_time, strictness, seed};
  return edited(graph, start.ops, work, should_stop,
                [&](Timeline& timeline) { timeline.load(Annealer(timeline, how).run()); });
}

using Column = py::array_t<std::int64_t, py::array::c_style>;

py::object cut_of(int nodes, const Column& tails, const Column& heads, const Column& capacities) {
  if (tails.size() != heads.size() || tails.size() != capacities.size()) {
    throw std::invalid_argument("each arc needs a tail, a head and a capacity");
  }
  const std::int64_t *tail = tails.data(), *head = heads.data(), *capacity = capacities.data();
  std::vector<Arc> arcs(tails.size());
  const auto node = [&](std::int64_t id) { return 0 <= id && id < nodes ? static_cast<int>(id) : kNone; };
  for (Arc& arc : arcs) arc = {node(*tail++), node(*head++), *capacity++};
  std::optional<MinimumCut> cut;
  {
    py::gil_scoped_release unlocked;
    cut = minimum_cut(nodes, std::move(arcs));
  }
  if (!cut) return py::none();
  py::array_t<bool> on_sink_side(nodes);
  std::copy(cut->on_sink_side.begin(), cut->on_sink_side.end(), on_sink_side.mutable_data());
  return py::make_tuple(cut->capacity, on_sink_side);
}

}  // namespace

PYBIND11_MODULE(_kernel, module) {
  module.attr("UNCUTTABLE") = kUncuttable;
  module.def("minimum_cut", &cut_of, "nodes"_a, "tails"_a, "heads"_a, "capacities"_a);
  py::class_<Draft>(module, "Draft")
      .def_readonly("runs", &Draft::ops)
      .def_property_readonly("run_count", [](const Draft& draft) { return draft.ops.size(); })
      .def_readonly("peak_bytes", &Draft::peak_bytes)
      .def_readonly("added_us", &Draft::added_us)
      .def_readonly("work", &Draft::work);
  py::class_<Graph>(module, "Kernel")
      .def(py::init(&make_graph), "times_us"_a, "workspace_bytes"_a, "reads"_a, "runs_once"_a, "deadlines"_a, "sizes"_a,
           "producers"_a, "kept"_a, "never_saved"_a, "turn"_a, "resident_bytes"_a)
      .def("measure", &measure)
      .def("live_bytes", &live_bytes)
      .def("postpone_reruns", &postpone_reruns)
      .def("fit", &fit, "start"_a, "budget_bytes"_a, "price"_a, "elsewhere"_a, "foresight"_a, "most_runs"_a, "seed"_a,
           "work"_a, "should_stop"_a)
      .def("trim", &trim, "start"_a, "budget_bytes"_a, "seed"_a, "work"_a, "should_stop"_a)
      .def("anneal", &anneal, "start"_a, "budget_bytes"_a, "price"_a, "hottest_us"_a, "good_enough_us"_a, "may_rerun"_a,
           "descent_bytes"_a, "most_added_us"_a, "strictness"_a, "seed"_a, "work"_a, "should_stop"_a);
}
