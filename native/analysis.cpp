#include "analysis.h"

#include <algorithm>
#include <numeric>

namespace tangents {
namespace {

using Integers = std::vector<std::int32_t>;

// The numbers below `count`, grouped by a key below `keys`. Each group keeps their order.
class Groups {
 public:
  template <class Key>
  Groups(Index count, Index keys, const Key& key) : starts_(keys + 1), members_(count) {
    for (Index i = 0; i < count; ++i) ++starts_[key(i) + 1];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    Integers next = starts_;
    for (std::int32_t i = 0; i < count; ++i) members_[next[key(i)]++] = i;
  }

  struct Group {
    const std::int32_t *first, *last;
    const std::int32_t* begin() const { return first; }
    const std::int32_t* end() const { return last; }
  };
  Group operator[](Index key) const {
    return {members_.data() + starts_[key], members_.data() + starts_[key + 1]};
  }

 private:
  Integers starts_, members_;
};

// The places of the values in the lower triangle, once the coordinates are in this order.
struct Lower {
  Integers rows, columns;

  Lower(const Pattern& pattern, const Integers& order)
      : rows(pattern.count), columns(pattern.count) {
    Integers place(pattern.n, -1);
    const auto checked = [&](std::int32_t i) {
      require(0 <= i && i < pattern.n, "an index is out of range");
      return i;
    };
    for (std::int32_t i = 0; i < pattern.n; ++i) place[checked(order[i])] = i;
    require(std::count(place.begin(), place.end(), -1) == 0, "the order is no permutation");
    for (Index e = 0; e < pattern.count; ++e) {
      const std::int32_t i = place[checked(pattern.rows[e])];
      const std::int32_t j = place[checked(pattern.columns[e])];
      rows[e] = std::max(i, j);
      columns[e] = std::min(i, j);
    }
  }
};

// A column's parent is the first later one that its elimination changes, or n if there is none.
struct Tree {
  Integers parents, counts;  // the latter of each column's entries in the factor
  Index size = 0;

  // Row i of the factor is the union of the paths up to i from the matrix's entries in that row.
  Tree(const Lower& lower, std::int32_t n, Index limit) : parents(n, n), counts(n, 1), size(n) {
    const Groups by_row(Index(lower.rows.size()), n, [&](Index e) { return lower.rows[e]; });
    Integers last_row(n, -1);
    for (std::int32_t i = 0; i < n && size <= limit; ++i) {
      last_row[i] = i;
      for (const std::int32_t e : by_row[i]) {
        for (std::int32_t j = lower.columns[e]; last_row[j] != i; j = parents[j]) {
          parents[j] = std::min(parents[j], i);
          last_row[j] = i;
          ++counts[j];
          ++size;
        }
      }
    }
  }

  // Numbers the columns so that each subtree is a run of them, which changes no entry of the
  // factor.
  void postorder(Integers& order) {
    const auto n = static_cast<std::int32_t>(parents.size());
    Integers sizes(n + 1, 1), places(n + 1, n), free_before(n + 1, n);
    for (std::int32_t j = 0; j < n; ++j) sizes[parents[j]] += sizes[j];
    for (std::int32_t j = n - 1; j >= 0; --j) {
      free_before[j] = places[j] = free_before[parents[j]] - 1;
      free_before[parents[j]] -= sizes[j];
    }
    for (std::int32_t& parent : parents) parent = places[parent];
    for (Integers* moved : {&order, &parents, &counts}) {
      const Integers old = *moved;
      for (std::int32_t j = 0; j < n; ++j) (*moved)[places[j]] = old[j];
    }
  }

  // The first column of each supernode, and then n. Columns with the same rows share a supernode.
  // So does a child that adds few stored zeros, since a small panel is mostly overhead.
  Integers supernodes() const {
    const auto n = static_cast<std::int32_t>(parents.size());
    Integers firsts{n};
    Index stop = n, boundary = 0, needed = 0;  // of the supernode that is growing backwards
    for (std::int32_t last = n - 1, first = 0; last >= 0; last = first - 1) {
      Index own = counts[last];
      for (first = last; first > 0 && continues(first - 1); --first) own += counts[first - 1];
      const Index width = stop - first, stored = width * (width + 1) / 2 + width * boundary;
      const double zeros = 1 - double(needed + own) / double(stored);
      if (parents[last] < stop && zeros < (width <= 16 ? 0.6 : width <= 48 ? 0.1 : 0.03)) {
        firsts.back() = first;
        needed += own;
      } else {
        firsts.push_back(first);
        stop = last + 1;
        boundary = counts[last] - 1;
        needed = own;
      }
    }
    std::reverse(firsts.begin(), firsts.end());
    return firsts;
  }

  bool continues(std::int32_t j) const {
    return parents[j] == j + 1 && counts[j] == counts[j + 1] + 1;
  }
};

}  // namespace

Analysis analyse(const Pattern& pattern, const std::int32_t* order, Index limit) {
  require(std::max({pattern.n + 1, pattern.count, limit}) <= INT32_MAX, "a size is too large");
  const auto n = static_cast<std::int32_t>(pattern.n);
  Analysis found;
  found.order.assign(order, order + n);
  Tree tree(Lower(pattern, found.order), n, limit);
  if (tree.size > limit) return {{}, {}, {}, {}, tree.size};
  tree.postorder(found.order);
  const Integers firsts = tree.supernodes();
  const auto count = static_cast<std::int32_t>(firsts.size()) - 1;
  Integers owners(n + 1, count);
  for (std::int32_t s = 0; s < count; ++s) {
    std::fill(owners.begin() + firsts[s], owners.begin() + firsts[s + 1], s);
    const Index width = firsts[s + 1] - firsts[s];
    found.size += width * (width + tree.counts[firsts[s + 1] - 1] - 1);
  }
  if (found.size > limit) return {{}, {}, {}, {}, found.size};

  const Lower lower(pattern, found.order);
  const auto parent_of = [&](Index s) { return owners[tree.parents[firsts[s + 1] - 1]]; };
  const Groups children(count, count + 1, parent_of);
  const Groups values(pattern.count, count, [&](Index e) { return owners[lower.columns[e]]; });
  Integers starts{0}, rows, relative, index(n), last_owner(n, -1);
  const auto entry_count = [&] { return static_cast<std::int32_t>(found.entries.size() / 2); };
  for (std::int32_t s = 0; s < count; ++s) {
    // A boundary has the rows of the supernode's own values, and those of its children's.
    const std::int32_t first = firsts[s], width = firsts[s + 1] - first;
    const auto add = [&](std::int32_t row) {
      if (row >= first + width && last_owner[row] != s) rows.push_back(row);
      last_owner[row] = s;
    };
    for (const std::int32_t e : values[s]) add(lower.rows[e]);
    for (const std::int32_t child : children[s]) {
      for (Index i = starts[child]; i < starts[child + 1]; ++i) add(rows[i]);
    }
    std::sort(rows.begin() + starts[s], rows.end());
    starts.push_back(static_cast<std::int32_t>(rows.size()));
    relative.resize(rows.size());

    std::iota(index.begin() + first, index.begin() + first + width, 0);
    for (std::int32_t i = starts[s]; i < starts[s + 1]; ++i) index[rows[i]] = width + i - starts[s];
    for (const std::int32_t child : children[s]) {
      for (Index i = starts[child]; i < starts[child + 1]; ++i) relative[i] = index[rows[i]];
    }
    const std::int32_t parent = parent_of(s) < count ? parent_of(s) : -1;
    found.nodes.insert(found.nodes.end(), {first, starts[s], entry_count(), parent});
    for (const std::int32_t e : values[s]) {
      const std::int32_t place = index[lower.rows[e]] * width + index[lower.columns[e]];
      found.entries.insert(found.entries.end(), {e, place});
    }
  }
  found.nodes.insert(found.nodes.end(), {n, starts[count], entry_count(), -1});
  for (std::size_t i = 0; i < rows.size(); ++i) {
    found.boundaries.insert(found.boundaries.end(), {rows[i], relative[i]});
  }
  return found;
}

}  // namespace tangents
