// Live bytes over time: a segment tree whose leaves are buckets of consecutive steps.
#pragma once

#include "graph.h"

namespace kernel {

// A stretch of steps: how much more is live after it than before, and the most more at any step within.
struct Span {
  static constexpr Bytes kNoStep = -(Bytes{1} << 61);
  Bytes change = 0, highest = kNoStep;
};

class Profile {
 public:
  void reset(int buckets, Bytes resident) {
    for (leaves_ = 1; leaves_ < buckets;) leaves_ *= 2;
    tree_.assign(2 * leaves_, Span{});
    known_.assign(leaves_, CachedExcess{});
    resident_ = resident;
  }

  // Takes effect at the next `refresh`.
  void set(int bucket, Span span) {
    const int node = leaves_ + bucket;
    if (tree_[node].change == span.change && tree_[node].highest == span.highest) return;
    tree_[node] = span;
    changed_.push_back(node);
  }

  // Climbs a level at a time, so that the paths of nearby buckets merge. Returns the work done.
  int refresh() {
    int work = 0;
    std::sort(changed_.begin(), changed_.end());
    for (std::size_t count = changed_.size(); count && changed_[0] > 1; work += static_cast<int>(count)) {
      std::size_t parents = 0;
      for (std::size_t index = 0; index < count; ++index) {
        const int node = changed_[index] / 2;
        if (parents && changed_[parents - 1] == node) continue;
        const Span &left = tree_[2 * node], &right = tree_[2 * node + 1];
        tree_[node] = {left.change + right.change, std::max(left.highest, left.change + right.highest)};
        known_[node].room = CachedExcess{}.room;
        changed_[parents++] = node;
      }
      count = parents;
    }
    changed_.clear();
    return work;
  }

  Bytes peak() const { return resident_ + tree_[1].highest; }

  int peak_bucket() const {
    int node = 1;
    while (node < leaves_) node = 2 * node + (tree_[2 * node].highest < tree_[node].highest);
    return node - leaves_;
  }

  Bytes live_before(int bucket) const {
    Bytes live = resident_;
    for (int node = leaves_ + bucket; node > 1; node /= 2)
      if (node & 1) live += tree_[node - 1].change;
    return live;
  }

  // The sum over buckets of how far each is over the budget.
  double excess(Bytes budget, Meter& meter) const { return excess_under(1, budget - resident_, meter); }

  // One of the buckets that are over the budget; there must be one.
  int any_bucket_over(Bytes budget, Random& random) const {
    int node = 1;
    for (Bytes room = budget - resident_; node < leaves_;) {
      const Span &left = tree_[2 * node], &right = tree_[2 * node + 1];
      const bool go_right = left.highest <= room || (left.change + right.highest > room && random.below(2));
      if (go_right) room -= left.change;
      node = 2 * node + go_right;
    }
    return node - leaves_;
  }

 private:
  // An edit leaves most subtrees, and the room before them, as they were.
  struct CachedExcess {
    Bytes room = std::numeric_limits<Bytes>::max();
    double excess = 0;
  };

  double excess_under(int node, Bytes room, Meter& meter) const {
    if (tree_[node].highest <= room) return 0;
    if (node >= leaves_) return static_cast<double>(tree_[node].highest - room);
    if (known_[node].room != room) {
      meter.add(1);
      const double left = excess_under(2 * node, room, meter);
      known_[node] = {room, left + excess_under(2 * node + 1, room - tree_[2 * node].change, meter)};
    }
    return known_[node].excess;
  }

  std::vector<Span> tree_;
  Ids changed_;
  mutable std::vector<CachedExcess> known_;
  int leaves_ = 1;
  Bytes resident_ = 0;
};

}  // namespace kernel
