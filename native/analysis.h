// The symbolic part of a sparse Cholesky factorisation: which dense panels it is made of.
#pragma once

#include "call.h"

namespace tangents {

// The distinct places of a symmetric matrix's values, each in either triangle.
struct Pattern {
  Index n, count;
  const std::int32_t *rows, *columns;
};

// A *supernode* is a run of columns that share a panel, as `panels.h` describes it. Its *parent* is
// the one that owns the first row of its boundary, and has all the other rows in its front.
// Children come before their parents. Each table is row-major, and counts in the order below.
struct Analysis {
  // The coordinate that is eliminated at each place.
  std::vector<std::int32_t> order;
  // For each supernode and one beyond: its first column, its first row of `boundaries`, its first
  // row of `entries`, and its parent, which is −1 for a root.
  std::vector<std::int32_t> nodes;
  // For each row of each boundary: that row, and its index in the parent's front.
  std::vector<std::int32_t> boundaries;
  // For each value: its index, and its place in its panel.
  std::vector<std::int32_t> entries;
  // Of all the panels together.
  Index size = 0;
};

// The factor has the entries that it has in the given `order`, though it finds them in another. If
// its size is over `limit`, the result holds only a lower bound on that.
Analysis analyse(const Pattern& pattern, const std::int32_t* order, Index limit);

}  // namespace tangents
