// A supernodal Cholesky factorisation, products and solves with it, and the selected inverse.
//
// The factor is its panels, end to end, as `analysis.h` plans them. Going up the tree, each
// supernode passes what its boundary has lost to its parent's front. Going down, it reads the
// inverse on its boundary from there. So only the fronts on one path are held at a time.

#include "kernel.h"
#include "panels.h"

namespace tangents::TANGENTS_VECTORS {
namespace {

using Table = Matrix<std::int32_t>;

Table table(Call& call, std::string_view axes) {
  const Members found = call.table(Type::int32, axes);
  return packed(static_cast<std::int32_t*>(found.data), found.rows, found.columns);
}

struct Node {
  Index first, width, height, parent;
  Index start;        // of its panel in the factor
  Index first_child;  // or −1
  Table boundary, entries;

  template <class T>
  Matrix<T> panel(const Matrix<T>& factor) const {
    return packed(factor.data + start, height, width);
  }
};

// The plan, with every index checked, so that no table can lead outside an array.
class Plan {
 public:
  // The call's arrays have given the sizes v of the values and s of the factor.
  explicit Plan(Call& call)
      : order(table(call, "n")),
        nodes_(table(call, "N4")),
        boundaries_(table(call, "B2")),
        entries_(table(call, "v2")) {
    n = order.columns;
    count = nodes_.rows - 1;
    require(count >= 0, "the plan has no end");
    const std::array<Index, 3> ends{n, boundaries_.rows, entries_.rows};
    for (Index j = 0; j < 3; ++j) {
      require(nodes_(0, j) == 0 && nodes_(count, j) == ends[j], "the plan does not cover a table");
      for (Index s = 0; s < count; ++s) is_sound_ &= nodes_(s, j) <= nodes_(s + 1, j);
    }
    require(is_sound_, "the supernodes are out of order");
    starts_.assign(count + 1, 0);
    first_children_.assign(count, -1);
    for (Index s = 0; s < count; ++s) check(s);
    for (Index i = 0; i < n; ++i) is_sound_ &= 0 <= order[i] && order[i] < n;
    require(is_sound_, "an index of the plan is out of range");
    require(call.size('s') < 0 || call.size('s') == size(), "the factor has the wrong size");
  }

  Node operator[](Index s) const {
    const auto length = [&](Index j) { return Index{nodes_(s + 1, j)} - nodes_(s, j); };
    return {nodes_(s, 0),
            length(0),
            length(0) + length(1),
            nodes_(s, 3),
            starts_[s],
            first_children_[s],
            boundaries_.some_rows(nodes_(s, 1), length(1)),
            entries_.some_rows(nodes_(s, 2), length(2))};
  }
  Index size() const { return starts_[count]; }
  double work() const { return 100 * double(size()); }

  const Table order;
  Index n = 0, count = 0;

 private:
  void check(Index s) {
    const Node node = (*this)[s];
    const bool is_root = node.parent == -1;
    require(is_root || (s < node.parent && node.parent < count), "a parent is out of range");
    require(node.width > 0 && node.height <= n, "a supernode has the wrong size");
    const Index parent_height = is_root ? 0 : (*this)[node.parent].height;
    Index last = -1;
    for (Index i = 0; i < node.boundary.rows; last = node.boundary(i++, 1)) {
      is_sound_ &= node.first + node.width <= node.boundary(i, 0) && node.boundary(i, 0) < n;
      is_sound_ &= last < node.boundary(i, 1) && node.boundary(i, 1) < parent_height;
    }
    for (Index e = 0; e < node.entries.rows; ++e) {
      is_sound_ &= 0 <= node.entries(e, 0) && node.entries(e, 0) < entries_.rows;
      is_sound_ &= 0 <= node.entries(e, 1) && node.entries(e, 1) < node.height * node.width;
    }
    starts_[s + 1] = starts_[s] + node.height * node.width;
    if (!is_root && first_children_[node.parent] < 0) first_children_[node.parent] = s;
  }

  const Table nodes_, boundaries_, entries_;
  std::vector<Index> starts_, first_children_;
  bool is_sound_ = true;
};

// The fronts that are in use. The memory of one that is released serves the next.
template <class T>
class Fronts {
 public:
  explicit Fronts(const Plan& plan) : plan_(plan), held_(plan.count) {}

  Matrix<T> operator[](Index s) {
    const Index height = plan_[s].height;
    return packed(held_[s].template reserve<T>(height * height), height, height);
  }
  Matrix<T> open(Index s) {
    if (!spare_.empty()) {
      held_[s] = std::move(spare_.back());
      spare_.pop_back();
    }
    return (*this)[s];
  }
  void release(Index s) { spare_.push_back(std::exchange(held_[s], {})); }

 private:
  const Plan& plan_;
  std::vector<Memory> held_, spare_;
};

// From the leaves up: fills each panel of `found` with the `values`, less what earlier supernodes
// took. `step(node, loss)` then works on it, and says what the boundary loses.
template <class T, class F>
void eliminate(Worker& worker, const Plan& plan, const Matrix<T>& values, const Matrix<T>& found,
               const F& step) {
  Fronts<double> losses(plan);  // A parent may add up a million children.
  for (Index s = 0; s < plan.count; ++s) {
    const Worker::Scope scope(worker);
    const Node node = plan[s];
    const Index width = node.width, b = node.boundary.rows;
    const Matrix<T> panel = node.panel(found), loss = worker.matrix<T>(b, b);
    const Matrix<double> lost = node.first_child < 0 ? Matrix<double>{} : losses[s];
    std::fill_n(panel.data, node.height * width, T{});
    for (Index e = 0; e < node.entries.rows; ++e) {
      panel[node.entries(e, 1)] = values[node.entries(e, 0)];
    }
    for (Index i = 0; i < node.height && lost; ++i) {
      for (Index j = 0; j < std::min(width, i + 1); ++j) panel(i, j) = T(panel(i, j) - lost(i, j));
    }
    step(node, loss);
    if (node.parent >= 0) {
      const bool is_first = plan[node.parent].first_child == s;
      const Matrix<double> parent = is_first ? losses.open(node.parent) : losses[node.parent];
      for (Index i = 0; i < parent.rows && is_first; ++i) std::fill_n(parent.row(i), i + 1, 0.0);
      for (Index i = 0; i < b; ++i) {
        double* row = parent.row(node.boundary(i, 1));
        for (Index j = 0; j <= i; ++j) {
          row[node.boundary(j, 1)] += loss(i, j) + (lost ? lost(width + i, width + j) : 0);
        }
      }
    }
    if (lost) losses.release(s);
  }
}

// The front of a supernode, with its boundary read from the parent's. It is asked for from the root
// down, and lasts until its children have been.
template <class T>
Front<T> inherited(Fronts<T>& fronts, const Plan& plan, Index s) {
  const Node node = plan[s];
  const Front<T> front(fronts.open(s), node.width);
  if (node.parent >= 0) {
    const Matrix<T> parent = fronts[node.parent];
    assign(front.boundary,
           [&](Index i, Index j) { return parent.row(node.boundary(i, 1))[node.boundary(j, 1)]; });
    if (plan[node.parent].first_child == s) fronts.release(node.parent);
  }
  return front;
}

// Reads a front at the places of the values. Those off the diagonal are multiplied by `weight`.
template <class T>
void read_values(const Node& node, const Matrix<T>& front, T weight, const Matrix<T>& found) {
  const auto width = static_cast<std::int32_t>(node.width);
  for (Index e = 0; e < node.entries.rows; ++e) {
    const Index i = node.entries(e, 1) / width, j = node.entries(e, 1) % width;
    found[node.entries(e, 0)] = i == j ? front(i, j) : weight * front(i, j);
  }
}

// `found` = L x, Lᵀ x, L⁻¹ x or L⁻ᵀ x. Rows and columns of L keep the order of the coordinates.
template <class T>
void apply(Worker& worker, const Plan& plan, const Matrix<T>& factor, const Matrix<T>& given,
           const Matrix<T>& found, bool inverse, bool transposed) {
  const Index k = given.columns;
  const Matrix<double> x = worker.matrix<double>(plan.n, k);  // A row may add up a million terms.
  assign(x, [&](Index i, Index j) { return given(plan.order[i], j); });
  // Each order reads every row before it is changed, if multiplying, and after, if solving.
  for (Index step = 0; step < plan.count; ++step) {
    const Worker::Scope scope(worker);
    const Node node = plan[inverse != transposed ? step : plan.count - 1 - step];
    const Matrix<T> panel = node.panel(factor), corner = corner_of(panel).lower();
    const Matrix<T> front = worker.matrix<T>(node.height + node.width, k);
    const Matrix<T> own = front.some_rows(0, node.width),
                    spare = front.some_rows(node.height, own.rows);
    const Matrix<T> rest = front.some_rows(node.width, node.boundary.rows);
    const Matrix<double> own_rows = x.some_rows(node.first, node.width);
    assign(own, own_rows);
    if (transposed) {
      assign(rest, [&](Index i, Index j) { return x(node.boundary(i, 0), j); });
      if (inverse) {
        multiply(own, Mode::add, -1, below_of(panel).transposed(), rest);
        solve(corner.transposed(), own);
      } else {
        multiply(spare, panel.transposed(), front.some_rows(0, node.height));
      }
    } else {
      if (inverse) {
        solve(corner, own);
      } else {
        multiply(spare, corner, own);
      }
      multiply(rest, Mode::replace, inverse ? -1 : 1, below_of(panel), own);
      for (Index i = 0; i < rest.rows; ++i) {
        for (Index j = 0; j < k; ++j) x(node.boundary(i, 0), j) += rest(i, j);
      }
    }
    assign(own_rows, inverse ? own : spare);
  }
  for (Index i = 0; i < plan.n; ++i) assign(found.some_rows(plan.order[i], 1), x.some_rows(i, 1));
}

// The factor, the log-determinant, and whether the matrix is definite by more than rounding.
template <class T>
void sparse_factorise(Call& call) {
  const auto all_values = operand<T>(call, "v");
  const auto factors = result<T>(call, "s"), logdets = result<T>(call, "");
  const auto flags = result<bool>(call, "");
  const Plan plan(call);
  const auto member = [&](Worker& worker, const Matrix<T>& values, const Matrix<T>& wanted,
                          const Matrix<T>& logdet, const Matrix<bool>& is_definite) {
    const Matrix<T> factor = wanted ? wanted : worker.matrix<T>(1, plan.size());
    double logs = 0;
    eliminate(worker, plan, values, factor, [&](const Node& node, const Matrix<T>& loss) {
      const Matrix<T> panel = node.panel(factor);
      factorise_panel(worker, panel, loss);
      for (Index i = 0; i < node.width; ++i) logs += std::log(panel(i, i));
    });
    if (logdet) logdet[0] = T(2 * logs);
    if (!is_definite) return;
    const auto solve = [&](const Matrix<T>& x, bool transposed) {
      apply(worker, plan, factor, x, x, true, transposed);
    };
    is_definite[0] = std::isfinite(logs) && is_clear_of_rounding<T>(worker, plan.n, solve);
  };
  for_members(call, plan.work(), member, all_values, factors, logdets, flags);
}

template <class T>
void sparse_apply(Call& call) {
  operand<T>(call, "v");  // Only the portable method reads the values.
  const auto factors = operand<T>(call, "s"), columns = operand<T>(call, "nk");
  const auto images = result<T>(call, "nk");
  const Plan plan(call);
  const bool inverse = call.flag("inverse"), transposed = call.flag("transposed");
  constexpr Index strip = 32;
  const Index k = call.size('k'), strips = (k + strip - 1) / strip;
  for_items(call.threads(), call.members() * strips, plan.work(), [&](Worker& worker, Index item) {
    const Index member = item / strips, left = item % strips * strip;
    const auto own = [&](const Batch<T>& x) {
      return x[member].block(0, left, plan.n, std::min(strip, k - left));
    };
    if (images.data) {
      apply(worker, plan, factors[member], own(columns), own(images), inverse, transposed);
    }
  });
}

// The inverse, at the places of the values.
template <class T>
void sparse_inverse(Call& call) {
  operand<T>(call, "v");
  const auto factors = operand<T>(call, "s");
  const auto inverses = result<T>(call, "v");
  const Plan plan(call);
  const auto member = [&](Worker& worker, const Matrix<T>& factor, const Matrix<T>& inverse) {
    Fronts<T> fronts(plan);
    for (Index s = plan.count - 1; s >= 0 && inverse; --s) {
      const Worker::Scope scope(worker);
      const Node node = plan[s];
      const Front<T> z = inherited(fronts, plan, s);
      Takahashi<T>(worker, node.panel(factor)).complete_inverse(z);
      read_values(node, z.whole, T(1), inverse);
      if (node.first_child < 0) fronts.release(s);
    }
  };
  for_members(call, plan.work(), member, factors, inverses);
}

// The Hessian of the log-determinant in the values, times a direction.
template <class T>
void sparse_curvature(Call& call) {
  operand<T>(call, "v");
  const auto factors = operand<T>(call, "s"), directions = operand<T>(call, "v");
  const auto products = result<T>(call, "v");
  const Plan plan(call);
  const auto member = [&](Worker& worker, const Matrix<T>& factor, const Matrix<T>& direction,
                          const Matrix<T>& product) {
    const Matrix<T> change = worker.matrix<T>(1, plan.size());
    eliminate(worker, plan, direction, change, [&](const Node& node, const Matrix<T>& loss) {
      change_panel(worker, node.panel(factor), node.panel(factor), node.panel(change), loss);
    });
    Fronts<T> fronts(plan), changes(plan);
    for (Index s = plan.count - 1; s >= 0 && product; --s) {
      const Worker::Scope scope(worker);
      const Node node = plan[s];
      const Front<T> z = inherited(fronts, plan, s), dz = inherited(changes, plan, s);
      const Takahashi<T> step(worker, node.panel(factor));
      step.complete_inverse(z);
      step.complete_change(dz, z, node.panel(change));
      read_values(node, dz.whole, T(2), product);
      if (node.first_child >= 0) continue;
      fronts.release(s);
      changes.release(s);
    }
  };
  for_members(call, plan.work(), member, factors, directions, products);
}

// The terms of a product with a sparse matrix of m rows, n columns and v values.
class Terms {
 public:
  explicit Terms(Call& call) : terms_(table(call, "3E")), side_(call.flag("transposed") ? 1 : 0) {
    const Index m = call.size('m'), n = call.size('n'), v = call.size('v');
    std::array<std::uint32_t, 3> most{};  // A negative index reads as a large one.
    for_each([&](std::uint32_t i, std::uint32_t j, std::uint32_t place) {
      most = {std::max(most[0], i), std::max(most[1], j), std::max(most[2], place)};
    });
    require(std::max({m, n, v}) <= INT32_MAX, "a size is too large");
    require(terms_.columns == 0 || (most[0] < m && most[1] < n && most[2] < v),
            "a term is out of range");
  }

  template <class F>
  void for_each(const F& visit, bool backwards = false) const {
    for (Index step = 0; step < terms_.columns; ++step) {
      const Index e = backwards ? terms_.columns - 1 - step : step;
      visit(terms_.row(side_)[e], terms_.row(1 - side_)[e], terms_.row(2)[e]);
    }
  }
  double work(const Call& call) const { return 50 * double(terms_.columns * call.size('k')); }

 private:
  Table terms_;
  Index side_;
};

// Calls `add(sums)`, and leaves those sums in `found`. One of them may have a million terms.
template <class T, class F>
void accumulate(Worker& worker, const Matrix<T>& found, const F& add) {
  const Index size = found.rows * found.columns;
  if constexpr (std::is_same_v<T, double>) {
    std::fill_n(found.data, size, 0.0);
    add(found);
  } else {
    const Matrix<double> sums = packed(worker.zeros<double>(size), found.rows, found.columns);
    add(sums);
    std::copy_n(sums.data, size, found.data);
  }
}

template <class T>
void sparse_product(Call& call) {
  const auto all_values = operand<T>(call, "v"), columns = operand<T>(call, "nk");
  const auto images = result<T>(call, "mk");
  const Terms terms(call);
  const auto member = [&](Worker& worker, const Matrix<T>& values, const Matrix<T>& x,
                          const Matrix<T>& found) {
    accumulate(worker, found, [&](const Matrix<double>& sums) {
      with_width(sums.columns, [&](auto k) {
        terms.for_each([&](Index i, Index j, Index place) {
          const T value = values[place];
          for (Index c = 0; c < k; ++c) sums.data[i * k + c] += value * x.data[j * k + c];
        });
      });
    });
  };
  for_members(call, terms.work(call), member, all_values, columns, images);
}

// The gradient of Σ y · (A x) in the values.
template <class T>
void sparse_product_gradient(Call& call) {
  const auto lefts = operand<T>(call, "mk"), rights = operand<T>(call, "nk");
  const auto gradients = result<T>(call, "v");
  const Terms terms(call);
  const auto member = [&](Worker& worker, const Matrix<T>& y, const Matrix<T>& x,
                          const Matrix<T>& found) {
    if (!found) return;
    accumulate(worker, found, [&](const Matrix<double>& sums) {
      with_width(x.columns, [&](auto k) {
        terms.for_each([&](Index i, Index j, Index place) {
          sums[place] += dot(y.data + i * k, x.data + j * k, k);
        });
      });
    });
  };
  for_members(call, terms.work(call), member, lefts, rights, gradients);
}

// A solve with a matrix that is triangular in some order. The terms come row by row in that order,
// and each row ends with one on the diagonal, which stands for its pivot.
template <class T>
void sparse_substitute(Call& call) {
  const auto all_values = operand<T>(call, "v"), all_pivots = operand<T>(call, "m");
  const auto sides = operand<T>(call, "nk");
  const auto solutions = result<T>(call, "nk");
  require(call.size('m') == call.size('n'), "the matrix is not square");
  const Terms terms(call);
  const bool backwards = call.flag("transposed");
  const auto member = [&](Worker& worker, const Matrix<T>& values, const Matrix<T>& pivots,
                          const Matrix<T>& b, const Matrix<T>& found) {
    accumulate(worker, found, [&](const Matrix<double>& x) {
      assign(x, b);
      with_width(x.columns, [&](auto k) {
        const auto step = [&](Index i, Index j, Index place) {
          double *row = x.data + i * k, *other = x.data + j * k;
          for (Index c = 0; c < k; ++c) {
            row[c] = i == j ? row[c] / pivots[i] : row[c] - values[place] * other[c];
          }
        };
        terms.for_each(step, backwards);
      });
    });
  };
  for_members(call, terms.work(call), member, all_values, all_pivots, sides, solutions);
}

}  // namespace

bool run_sparse(std::string_view name, Call& call) {
  return run_among(name, call,
                   {TANGENTS_KERNEL(sparse_factorise), TANGENTS_KERNEL(sparse_apply),
                    TANGENTS_KERNEL(sparse_inverse), TANGENTS_KERNEL(sparse_curvature),
                    TANGENTS_KERNEL(sparse_product), TANGENTS_KERNEL(sparse_product_gradient),
                    TANGENTS_KERNEL(sparse_substitute)});
}

}  // namespace tangents::TANGENTS_VECTORS
