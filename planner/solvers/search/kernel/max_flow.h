// The minimum cut of planner/solvers/cut/flow.py, by push-relabel (Goldberg and Tarjan), exact in 64-bit integers.
//
// Of all minimum cuts it gives the one with the fewest nodes on the sink's side. There is only one such cut, so the
// answer does not depend on the order of the arcs or of the pushes. Flow that cannot reach the sink is left where it
// is, since returning it to the source would not change the cut.
#pragma once

#include <optional>
#include <stdexcept>

#include "graph.h"

namespace kernel {

using Flow = std::int64_t;

constexpr int kSource = 0, kSink = 1;
// Above all other capacities together. An arc that has it is hard: no cut may take it.
constexpr Flow kUncuttable = Flow{1} << 62;

struct Arc {
  int tail, head;
  Flow capacity;
};

struct MinimumCut {
  Flow capacity;
  std::vector<bool> on_sink_side;
};

class PushRelabel {
 public:
  // No hard arc may leave the source, which keeps every excess below kUncuttable.
  PushRelabel(int nodes, const std::vector<Arc>& arcs) : out_of_reach_(nodes), nodes_(nodes + 1), levels_(nodes) {
    for (const Arc& arc : arcs) {
      if (arc.tail != kSource) ++nodes_[arc.tail].first, ++nodes_[arc.head].first;
    }
    for (int node = 0; node < nodes; ++node) nodes_[node + 1].first += nodes_[node].first;
    edges_.resize(nodes_[nodes].first);
    for (const Arc& arc : arcs) {
      if (arc.tail == kSource) {
        nodes_[arc.head].excess += arc.capacity;
        continue;
      }
      const int forth = --nodes_[arc.tail].first, back = --nodes_[arc.head].first;
      edges_[forth] = {arc.head, back, arc.capacity};
      edges_[back] = {arc.tail, forth, 0};
    }
  }

  // The largest flow. After it, `reaches_sink` tells the sides of the cut.
  Flow run() {
    relabel_all();
    while (highest_active_ > 0) {
      const int node = levels_[highest_active_].active;
      if (node == kNone) {
        --highest_active_;
        continue;
      }
      levels_[highest_active_].active = nodes_[node].next_active;
      discharge(node);
      if (relabel_work_ > kScansBetweenSearches * (edges_.size() + nodes_.size())) relabel_all();
    }
    relabel_all();
    return nodes_[kSink].excess;
  }

  bool reaches_sink(int node) const { return nodes_[node].label < out_of_reach_; }

 private:
  // Labels drift below the distances. They are set right once relabelling has scanned the network this many times.
  static constexpr std::size_t kScansBetweenSearches = 2;

  struct Edge {
    int head, reverse;
    Flow room;
  };

  struct Node {
    Flow excess = 0;
    int label = 0;    // never above the distance to the sink, over edges with room
    int first = 0;    // its edges end where the next node's start
    int current = 0;  // no edge before this one can take a push
    int next_active = kNone, previous = kNone, next = kNone;
  };

  // The nodes of one label, as two linked lists: all of them, and those with an excess.
  struct Level {
    int all = kNone, active = kNone;
  };

  // Makes every label the true distance, by a search from the sink.
  void relabel_all() {
    for (Node& node : nodes_) node.label = out_of_reach_;
    std::fill_n(levels_.begin(), highest_ + 1, Level{});
    highest_ = highest_active_ = 0, relabel_work_ = 0;
    nodes_[kSink].label = 0;
    queue_.assign(1, kSink);
    for (std::size_t at = 0; at < queue_.size(); ++at) {
      const int node = queue_[at], label = nodes_[node].label + 1;
      for (int edge = nodes_[node].first; edge < nodes_[node + 1].first; ++edge) {
        const int tail = edges_[edge].head;
        if (reaches_sink(tail) || !edges_[edges_[edge].reverse].room) continue;
        join_level(tail, label, nodes_[tail].first);
        if (nodes_[tail].excess) activate(tail);
        queue_.push_back(tail);
      }
    }
  }

  // Pushes the node's excess towards the sink, until none is left or the sink is out of its reach.
  void discharge(int node) {
    Node& from = nodes_[node];
    for (; reaches_sink(node); relabel(node)) {
      for (int at = from.current, end = nodes_[node + 1].first; at < end; ++at) {
        Edge& edge = edges_[at];
        if (!edge.room || nodes_[edge.head].label != from.label - 1) continue;
        const Flow flow = std::min(from.excess, edge.room);
        if (!nodes_[edge.head].excess) activate(edge.head);
        edge.room -= flow, edges_[edge.reverse].room += flow;
        from.excess -= flow, nodes_[edge.head].excess += flow;
        if (!from.excess) {
          from.current = at;
          return;
        }
      }
    }
  }

  void relabel(int node) {
    const int old_label = nodes_[node].label;
    leave_level(node);
    if (levels_[old_label].all == kNone) return drop_levels_above(old_label);
    int label = out_of_reach_, current = 0;
    for (int at = nodes_[node].first; at < nodes_[node + 1].first; ++at, ++relabel_work_) {
      const Edge& edge = edges_[at];
      if (edge.room && nodes_[edge.head].label + 1 < label) label = nodes_[edge.head].label + 1, current = at;
    }
    if (label < out_of_reach_) join_level(node, label, current);
  }

  // A path to the sink passes through every lower label, so none leads across an empty level.
  void drop_levels_above(int empty) {
    for (; highest_ >= empty; --highest_) {
      for (int node = levels_[highest_].all; node != kNone; node = nodes_[node].next) {
        nodes_[node].label = out_of_reach_;
      }
      levels_[highest_] = {};
    }
  }

  void join_level(int node, int label, int current) {
    Node& joining = nodes_[node];
    joining.label = label, joining.current = current;
    joining.previous = kNone, joining.next = std::exchange(levels_[label].all, node);
    if (joining.next != kNone) nodes_[joining.next].previous = node;
    highest_ = std::max(highest_, label);
  }

  void leave_level(int node) {
    Node& leaving = nodes_[node];
    (leaving.previous == kNone ? levels_[leaving.label].all : nodes_[leaving.previous].next) = leaving.next;
    if (leaving.next != kNone) nodes_[leaving.next].previous = leaving.previous;
    leaving.label = out_of_reach_;
  }

  void activate(int node) {
    const int label = nodes_[node].label;
    nodes_[node].next_active = std::exchange(levels_[label].active, node);
    highest_active_ = std::max(highest_active_, label);
  }

  const int out_of_reach_;  // the label of a node with no path to the sink
  std::vector<Node> nodes_;
  std::vector<Edge> edges_;
  std::vector<Level> levels_;
  Ids queue_;
  int highest_ = 0, highest_active_ = 0;
  std::size_t relabel_work_ = 0;  // edges looked at since the last `relabel_all`
};

// The nodes that hard arcs tie to one end: those that the source reaches over them, or those that reach the sink.
inline std::vector<bool> tied_to(int end, int nodes, const std::vector<Arc>& arcs) {
  Ids last_arc(nodes, kNone), earlier_arc(arcs.size()), waiting{end};
  for (int at = 0; at < static_cast<int>(arcs.size()); ++at) {
    if (arcs[at].capacity < kUncuttable) continue;
    earlier_arc[at] = std::exchange(last_arc[end == kSource ? arcs[at].tail : arcs[at].head], at);
  }
  std::vector<bool> is_tied(nodes);
  is_tied[end] = true;
  while (!waiting.empty()) {
    const int node = waiting.back();
    waiting.pop_back();
    for (int at = last_arc[node]; at != kNone; at = earlier_arc[at]) {
      const int other = end == kSource ? arcs[at].head : arcs[at].tail;
      if (!is_tied[other]) is_tied[other] = true, waiting.push_back(other);
    }
  }
  return is_tied;
}

inline void check_network(int nodes, const std::vector<Arc>& arcs) {
  if (nodes <= kSink) throw std::invalid_argument("a network needs a source and a sink");
  Flow total = 0;
  for (const Arc& arc : arcs) {
    if (std::min(arc.tail, arc.head) < 0 || std::max(arc.tail, arc.head) >= nodes) {
      throw std::invalid_argument("an arc's end is not a node");
    }
    if (arc.capacity == kUncuttable) continue;
    if (arc.capacity < 0 || arc.capacity >= kUncuttable - total) {
      throw std::invalid_argument("capacities must be 0 or more, and below 2^62 together");
    }
    total += arc.capacity;
  }
}

// Empty if every cut takes a hard arc.
inline std::optional<MinimumCut> minimum_cut(int nodes, std::vector<Arc> arcs) {
  check_network(nodes, arcs);
  const std::vector<bool> with_source = tied_to(kSource, nodes, arcs), with_sink = tied_to(kSink, nodes, arcs);
  if (with_source[kSink]) return std::nullopt;
  // Tied nodes merge with their end, so that no hard arc leaves the source.
  Ids merged(nodes);
  int count = 2;
  for (int node = 0; node < nodes; ++node) {
    merged[node] = with_source[node] ? kSource : with_sink[node] ? kSink : count++;
  }
  for (Arc& arc : arcs) arc.tail = merged[arc.tail], arc.head = merged[arc.head];
  const auto carries_nothing = [](const Arc& arc) {
    return !arc.capacity || arc.tail == arc.head || arc.tail == kSink || arc.head == kSource;
  };
  arcs.erase(std::remove_if(arcs.begin(), arcs.end(), carries_nothing), arcs.end());
  PushRelabel flow(count, arcs);
  MinimumCut cut{flow.run(), std::vector<bool>(nodes)};
  for (int node = 0; node < nodes; ++node) cut.on_sink_side[node] = flow.reaches_sink(merged[node]);
  return cut;
}

}  // namespace kernel
