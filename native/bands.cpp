// The recurrences of a band. `band_factor.py` says what each one solves.
//
// A narrow band is taken a column at a time. A wide one is copied into dense panels, a few columns
// at a time, and takes the steps of `panels.h`. A batch of fairly narrow ones is taken by columns
// too, with a member in each lane of a vector.

#include "kernel.h"
#include "panels.h"

namespace tangents::TANGENTS_VECTORS {
namespace {

// A lower band, stored as SciPy stores it: row k holds the k-th diagonal.
template <class T>
struct Band {
  Matrix<T> bands;
  Index n, width;

  explicit Band(const Matrix<T>& stored)
      : bands(stored), n(stored.columns), width(std::min(stored.rows, stored.columns) - 1) {}

  T& operator()(Index i, Index j) const { return bands.row(i - j)[j]; }
  Index first_column(Index i) const { return std::max<Index>(i - width, 0); }
  Index last_row(Index j) const { return std::min(j + width, n - 1); }

  bool is_narrow() const { return width < 12 || !is_scalar<T>; }
  Index panel_width() const { return width < 48 ? 16 : 32; }

  // Room for the panel that starts at column j.
  Matrix<T> blank_panel(Worker& worker, Index j) const {
    const Index columns = std::min(panel_width(), n - j);
    return worker.matrix<T>(std::min(columns + width, n - j), columns);
  }

  Matrix<T> panel(Worker& worker, Index j) const {
    const Matrix<T> found = blank_panel(worker, j);
    std::fill_n(found.data, found.rows * found.down, T{});
    for_panel(found, j, [](T& stored, T& entry) { entry = stored; });
    return found;
  }

  void set_panel(Index j, const Matrix<T>& panel) const {
    for_panel(panel, j, [](T& stored, T& entry) { stored = entry; });
  }

  template <class F>
  void for_panel(const Matrix<T>& panel, Index j, const F& visit) const {
    for (Index k = 0; k <= std::min(width, panel.rows - 1); ++k) {
      T* diagonal = bands.row(k) + j;
      for (Index c = 0; c < std::min(panel.columns, panel.rows - k); ++c) {
        visit(diagonal[c], panel.row(k + c)[c]);
      }
    }
  }

  // Storage that lies outside the matrix.
  void clear_padding() const {
    for (Index k = 1; k < bands.rows; ++k) {
      std::fill(bands.row(k) + std::max<Index>(n - k, 0), bands.row(k) + n, T{});
    }
  }
};

// The last few columns of a band, each held in one piece with zeros on both sides of it. A step
// then reads them in vectors V of several entries, or of one.
template <class T, class V>
class Window {
 public:
  static constexpr Index widest = 63, lanes = std::is_same_v<T, V> ? 1 : lane_count<T>;

  Window(Worker& worker, Index width)
      : down_(3 * (width + lanes)), diagonal_(worker.zeros<T>((widest + 1) * down_) + width) {}

  // Entry (j, j), which those below it follow, and those above it precede.
  T* operator[](Index j) const { return diagonal_ + (j & widest) * down_; }

 private:
  Index down_;
  T* diagonal_;
};

// Calls `function(window, V, width)` and gives true, unless the band is better taken in panels.
template <class T, class F>
bool in_window(Worker& worker, const Band<T>& band, const F& function) {
  const Worker::Scope scope(worker);
  if constexpr (is_scalar<T>) {
    if (band.width > Window<T, T>::widest) return false;
    if (band.width > 4) {
      function(Window<T, Lanes<T>>(worker, band.width), Lanes<T>{}, band.width);
      return true;
    }
    with_width(band.width, [&](auto width) { function(Window<T, T>(worker, 4), T{}, width); });
  } else {
    function(Window<T, T>(worker, band.bands.rows), T{}, band.width);
  }
  return true;
}

double work_of(const Call& call) {
  require(call.size('p') > 0, "a band needs a diagonal");
  return double(call.size('n')) * double(call.size('p') + 10) * double(call.size('p') + 20);
}

// Calls `kernel(worker, bands...)` for each member, or for several at a time in `Lanes`.
template <class F, class... T>
void for_bands(const Call& call, const F& kernel, const Batch<T>&... arrays) {
  if (call.size('p') > 24) {
    for_members(call, work_of(call), kernel, arrays...);
  } else {
    for_members_in_lanes<1 << 16>(call, work_of(call), kernel, arrays...);
  }
}

// Takes each panel of `given` in turn, less what the earlier ones took, and stores it in `found`
// once `step(j, panel, loss)` has worked on it.
template <class T, class F>
void eliminate(Worker& worker, const Band<T>& given, const Band<T>& found, const F& step) {
  Matrix<T> lost = worker.matrix<T>(given.width, given.width).block(0, 0, 0, 0);
  Matrix<T> loss = worker.matrix<T>(given.width, given.width);
  for (Index j = 0; j < given.n; j += given.panel_width()) {
    const Worker::Scope scope(worker);
    const Matrix<T> panel = given.panel(worker, j);
    const Index width = panel.columns;
    for (Index i = 0; i < lost.rows; ++i) {
      for (Index c = 0; c < std::min(width, i + 1); ++c) panel.row(i)[c] -= lost.row(i)[c];
    }
    loss.rows = loss.columns = panel.rows - width;
    step(j, panel, loss);
    found.set_panel(j, panel);
    for (Index i = width; i < lost.rows; ++i) {
      for (Index c = width; c <= i; ++c) loss.row(i - width)[c - width] += lost.row(i)[c];
    }
    std::swap(lost, loss);
  }
}

// x = L⁻¹ x, or L⁻ᵀ x.
template <class T>
void substitute(Worker& worker, const Band<T>& factor, const Matrix<T>& x, bool is_lower) {
  const Index n = factor.n, side = factor.panel_width(), panels = (n + side - 1) / side;
  // A few columns do not repay the copying of panels until the band is wider than usual.
  const bool is_narrow = factor.is_narrow() || (x.columns <= 4 && factor.width < 32);
  for (Index step = 0; step < n && is_narrow; ++step) {
    const Index i = is_lower ? step : n - 1 - step;
    const Index terms = std::min(step, factor.width), away = is_lower ? -1 : 1;
    const auto entry = [&](Index k) { return factor.bands.row(k)[is_lower ? i - k : i]; };
    // The newest row comes last, so that the rest of the sum need not wait for it.
    const auto solve_columns = [&](Index c, auto rest) {
      using V = decltype(rest);
      rest = load<V>(x.row(i) + c);
      for (Index k = terms; k > 0; --k) rest -= entry(k) * load<V>(x.row(i + away * k) + c);
      store(x.row(i) + c, rest / entry(0));
    };
    constexpr int lanes = std::min(lane_count<T>, 4);
    Index c = 0;
    for (; c + lanes <= x.columns; c += lanes) solve_columns(c, Vector<T, lanes>{});
    for (; c < x.columns; ++c) solve_columns(c, T{});
  }
  for (Index step = 0; step < panels && !is_narrow; ++step) {
    const Worker::Scope scope(worker);
    const Index j = (is_lower ? step : panels - 1 - step) * side;
    const Matrix<T> panel = factor.panel(worker, j), below = below_of(panel);
    const Matrix<T> own = x.some_rows(j, panel.columns),
                    rest = x.some_rows(j + own.rows, below.rows);
    if (is_lower) {
      solve(corner_of(panel).lower(), own, worker.threads);
      multiply(rest, Mode::add, -1, below, own, worker.threads);
    } else {
      multiply(own, Mode::add, -1, below.transposed(), rest, worker.threads);
      solve(corner_of(panel).lower().transposed(), own, worker.threads);
    }
  }
}

template <class T>
void factorise(Worker& worker, const Matrix<T>& bands, const Matrix<T>& factor) {
  const Band<T> a(bands), l(factor);
  l.clear_padding();
  const auto by_columns = [&](const auto& window, auto rest, auto width) {
    using V = decltype(rest);
    for (Index j = 0; j < a.n; ++j) {
      T* column = window[j];
      const Index last = std::min<Index>(width, a.n - 1 - j);
      for (Index i = 0; i <= width; ++i) column[i] = i <= last ? bands.row(i)[j] : T{};
      T pivot{};
      for (Index i = 0; i <= width; i += window.lanes) {
        rest = load<V>(column + i);
        // The newest column comes last, so that the rest of the sum need not wait for it.
        for (Index k = width - i; k > 0; --k)
          rest -= window[j - k][k] * load<V>(window[j - k] + k + i);
        if (i == 0) pivot = square_root(load<T>(&rest));
        store(column + i, rest / pivot);
      }
      factor[j] = pivot;
      for (Index i = 1; i <= last; ++i) factor.row(i)[j] = column[i];
    }
  };
  if (in_window(worker, a, by_columns)) return;
  if constexpr (is_scalar<T>) {
    eliminate(worker, a, l, [&](Index, const Matrix<T>& panel, const Matrix<T>& loss) {
      factorise_panel(worker, panel, loss);
    });
  }
}

// The factor, whether its pivots are positive, and whether they are also clear of rounding.
template <class T>
void band_cholesky(Call& call) {
  const auto matrices = operand<T>(call, "pn");
  const auto factors = result<T>(call, "pn");
  const auto exist = result<bool>(call, ""), are_definite = result<bool>(call, "");
  if (factors.data) {
    const auto member = [](Worker& worker, const auto&... bands) { factorise(worker, bands...); };
    for_bands(call, member, matrices, factors);
  }
  const auto check = [](Worker& worker, const Matrix<T>& bands, const Matrix<T>& factor,
                        const Matrix<bool>& exists, const Matrix<bool>& is_definite) {
    const Band<T> l(factor ? factor : worker.matrix<T>(bands.rows, bands.columns));
    if (!factor) factorise(worker, bands, l.bands);
    const bool is_factor = has_pivots(Matrix<T>{l.bands.data, l.n, l.n, 0, 1});
    if (exists) exists[0] = is_factor;
    if (!is_definite) return;
    const auto solve = [&](const Matrix<T>& x, bool transposed) {
      substitute(worker, l, x, !transposed);
    };
    is_definite[0] = is_factor && is_clear_of_rounding<T>(worker, l.n, solve);
  };
  for_members(call, work_of(call), check, matrices, factors, exist, are_definite);
}

template <class T>
void factor_change(Worker& worker, const Matrix<T>& of_p, const Matrix<T>& of_q,
                   const Matrix<T>& difference, const Matrix<T>& change) {
  const Band<T> p(of_p), q(of_q), d(difference), x(change);
  if (!change) return;
  x.clear_padding();
  for (Index j = 0; j < d.n && d.is_narrow(); ++j) {
    for (Index i = j; i <= d.last_row(j); ++i) {
      T rest = d(i, j);
      for (Index k = d.first_column(i); k < j; ++k) rest -= x(i, k) * p(j, k) + q(i, k) * x(j, k);
      x(i, j) = i == j ? rest / (p(j, j) + q(j, j)) : (rest - q(i, j) * x(j, j)) / p(j, j);
    }
  }
  if constexpr (is_scalar<T>) {
    if (d.is_narrow()) return;
    eliminate(worker, d, x, [&](Index j, const Matrix<T>& panel, const Matrix<T>& loss) {
      change_panel(worker, p.panel(worker, j), q.panel(worker, j), panel, loss);
    });
  }
}

template <class T>
void band_change(Call& call) {
  const auto ps = operand<T>(call, "pn"), qs = operand<T>(call, "pn");
  const auto differences = operand<T>(call, "pn"), changes = result<T>(call, "pn");
  const auto member = [](Worker& worker, const auto&... bands) { factor_change(worker, bands...); };
  for_bands(call, member, ps, qs, differences, changes);
}

template <class T>
void takahashi_by_panels(Worker& worker, const Band<T>& l, const Band<T>& r, const Band<T>& z) {
  const Index side = l.panel_width(), most = side + l.width;
  Matrix<T> here = worker.matrix<T>(most, most), after = worker.matrix<T>(most, most);
  for (Index j = (l.n - 1) / side * side; j >= 0; j -= side) {
    const Worker::Scope scope(worker);
    const Matrix<T> panel = l.panel(worker, j);
    const Front<T> front(here.block(0, 0, panel.rows, panel.rows), panel.columns);
    assign(front.boundary, after);
    const Takahashi<T> step(worker, panel);
    if (r.bands) {
      step.complete_solution(front, r.panel(worker, j));
    } else {
      step.complete_inverse(front);
    }
    z.set_panel(j, here.block(0, 0, panel.rows, panel.columns));
    std::swap(here, after);
  }
}

// The symmetric Z for which Z L equals `right` within the band. With none, Z is the inverse.
template <class T>
void takahashi(Worker& worker, const Matrix<T>& factor, const Matrix<T>& right,
               const Matrix<T>& found) {
  const Band<T> l(factor), r(right), z(found);
  if (!found) return;
  z.clear_padding();
  const auto by_columns = [&](const auto& window, auto rest, auto width) {
    using V = decltype(rest);
    for (Index j = l.n - 1; j >= 0; --j) {
      T* column = window[j];
      const Index last = std::min<Index>(width, l.n - 1 - j);
      for (Index i = 1; i <= last && right; ++i) column[i] = right.row(i)[j];
      for (Index i = 1; i <= last; i += window.lanes) {
        rest = right ? load<V>(column + i) : V{};
        for (Index k = last; k > 0; --k) rest -= factor.row(k)[j] * load<V>(window[j + k] + i - k);
        store(column + i, rest / factor[j]);
      }
      T own = right ? right[j] : 1 / factor[j];
      for (Index k = last; k > 0; --k) {
        found.row(k)[j] = window[j + k][-k] = column[k];
        own -= column[k] * factor.row(k)[j];
      }
      found[j] = column[0] = own / factor[j];
    }
  };
  if (in_window(worker, l, by_columns)) return;
  if constexpr (is_scalar<T>) takahashi_by_panels(worker, l, r, z);
}

constexpr auto takahashi_of_member = [](Worker& worker, const auto&... bands) {
  takahashi(worker, bands...);
};

template <class T>
void band_takahashi(Call& call) {
  const auto factors = operand<T>(call, "pn"), sides = operand<T>(call, "pn");
  const auto solutions = result<T>(call, "pn");
  for_bands(call, takahashi_of_member, factors, sides, solutions);
}

template <class T>
void band_inverse(Call& call) {
  const auto factors = operand<T>(call, "pn"), inverses = result<T>(call, "pn");
  for_bands(call, takahashi_of_member, factors, Batch<T>{}, inverses);
}

template <class T>
void band_substitute(Call& call) {
  const auto factors = operand<T>(call, "pn"), sides = operand<T>(call, "nk");
  const auto solutions = result<T>(call, "nk");
  const bool is_lower = call.flag("lower");
  const auto member = [&](Worker& worker, const Matrix<T>& factor, const Matrix<T>& b,
                          const Matrix<T>& x) {
    if (!x) return;
    std::copy_n(b.data, b.rows * b.columns, x.data);
    substitute(worker, Band<T>(factor), x, is_lower);
  };
  for_members(call, work_of(call), member, factors, sides, solutions);
}

// Calls `visit(k, first, stop)` for a stretch of each band, which stays in the cache.
template <class T, class F>
void for_stretches(const Band<T>& a, Index columns, const F& visit) {
  const Index length = std::max<Index>(1024 / std::max<Index>(columns, 1), 1);
  for (Index first = 0; first < a.n; first += length) {
    for (Index k = 0; k <= a.width; ++k) visit(k, first, std::min(first + length, a.n - k));
  }
}

// A x, for a symmetric A.
template <class T>
void band_product(Call& call) {
  const auto matrices = operand<T>(call, "pn"), columns = operand<T>(call, "nk");
  const auto images = result<T>(call, "nk");
  const auto member = [](Worker&, const Matrix<T>& bands, const Matrix<T>& x, const Matrix<T>& y) {
    fill(y, T{});
    with_width(y.columns, [&](auto width) {
      for_stretches(Band<T>(bands), width, [&](Index k, Index first, Index stop) {
        const auto add = [&](T* to, const T* from) {
          for (Index j = first; j < stop; ++j) {
            const T entry = bands.row(k)[j];
            for (Index c = 0; c < width; ++c) to[j * width + c] += entry * from[j * width + c];
          }
        };
        add(y.row(k), x.data);
        if (k > 0) add(y.data, x.row(k));
      });
    });
  };
  for_members(call, work_of(call), member, matrices, columns, images);
}

// The gradient of Σ y · (A x) in the bands.
template <class T>
void band_product_gradient(Call& call) {
  const auto lefts = operand<T>(call, "nk"), rights = operand<T>(call, "nk");
  const auto gradients = result<T>(call, "pn");
  const auto member = [](Worker&, const Matrix<T>& y, const Matrix<T>& x, const Matrix<T>& found) {
    Band<T>(found).clear_padding();
    with_width(x.columns, [&](auto width) {
      for_stretches(Band<T>(found), width, [&](Index k, Index first, Index stop) {
        for (Index j = first; j < stop; ++j) {
          const Index own = j * width, later = (j + k) * width;
          const T below = dot(y.data + later, x.data + own, width);
          found.row(k)[j] = k == 0 ? below : below + dot(y.data + own, x.data + later, width);
        }
      });
    });
  };
  for_members(call, work_of(call), member, lefts, rights, gradients);
}

// Clears `found`, and calls `visit(k, j, first, stop)` for each k + j within the band, on stretches
// of columns that stay in the cache. A stretch may end beyond the matrix.
template <class T, class F>
void for_pairs_of_bands(Worker& worker, const Band<T>& found, const F& visit) {
  constexpr Index length = 256;
  const double work = 2.0 * double(found.n) * double(found.width + 1) * double(found.width + 1);
  fill(found.bands, T{});
  worker.threads.for_each((found.n + length - 1) / length, work, [&](Index stretch) {
    for (Index k = 0; k <= found.width; ++k) {
      for (Index j = 0; k + j <= found.width; ++j) {
        visit(k, j, stretch * length, (stretch + 1) * length);
      }
    }
  });
}

// The bands of X Yᵀ + Y Xᵀ, for lower bands X and Y.
template <class T>
void band_paired(Call& call) {
  const auto xs = operand<T>(call, "pn"), ys = operand<T>(call, "pn"), sums = result<T>(call, "pn");
  const auto member = [](Worker& worker, const Matrix<T>& x, const Matrix<T>& y,
                         const Matrix<T>& sum) {
    for_pairs_of_bands(worker, Band<T>(sum), [&](Index k, Index j, Index first, Index stop) {
      T* __restrict to = sum.row(k);
      const T *x_near = x.row(j), *x_far = x.row(k + j), *y_near = y.row(j), *y_far = y.row(k + j);
      const Index end = std::min(stop, sum.columns - k);
      for (Index i = std::max(first, j); i < end; ++i) {
        to[i] += x_far[i - j] * y_near[i - j] + y_far[i - j] * x_near[i - j];
      }
    });
  };
  for_members(call, work_of(call), member, xs, ys, sums);
}

// The lower bands of (C + Cᵀ) Y. That is the gradient in X of Σ C ∘ (X Yᵀ + Y Xᵀ).
template <class T>
void band_paired_gradient(Call& call) {
  const auto cs = operand<T>(call, "pn"), ys = operand<T>(call, "pn");
  const auto gradients = result<T>(call, "pn");
  const auto member = [](Worker& worker, const Matrix<T>& c, const Matrix<T>& y,
                         const Matrix<T>& found) {
    for_pairs_of_bands(worker, Band<T>(found), [&](Index k, Index j, Index first, Index stop) {
      const Index end = std::min(stop, found.columns - k - j);
      const auto add = [&](T* __restrict to, const T* from) {
        const T* weights = c.row(k) + j;
        for (Index i = first; i < end; ++i) to[i] += weights[i] * from[i];
      };
      add(found.row(k + j), y.row(j));
      add(found.row(j), y.row(k + j));
    });
  };
  for_members(call, work_of(call), member, cs, ys, gradients);
}

// The bands of diag(rows) A diag(columns).
template <class T>
void band_scaled(Call& call) {
  const auto of_rows = operand<T>(call, "n"), of_columns = operand<T>(call, "n");
  const auto matrices = operand<T>(call, "pn"), results = result<T>(call, "pn");
  const auto member = [](Worker& worker, const Matrix<T>& rows, const Matrix<T>& columns,
                         const Matrix<T>& bands, const Matrix<T>& found) {
    const Band<T> scaled(found);
    scaled.clear_padding();
    worker.threads.for_each(scaled.width + 1, 30 * double(found.rows * scaled.n), [&](Index k) {
      for (Index j = 0; j < scaled.n - k; ++j) {
        found.row(k)[j] = bands.row(k)[j] * rows[j + k] * columns[j];
      }
    });
  };
  for_members(call, work_of(call), member, of_rows, of_columns, matrices, results);
}

// Gaussian elimination with pivoting, of a symmetric band that need not be definite.
template <class T>
struct Pivoted {
  Band<T> a;
  Matrix<T> lu;  // U, which is twice as wide as the band, and below it each step's multipliers
  Index* swaps;

  // A matrix of zeros that holds `width` diagonals below its own, and twice as many above.
  Matrix<T> blank(Worker& worker) const {
    const Index width = std::max<Index>(a.width, 0);
    return {worker.zeros<T>(a.n * (3 * width + 1) + width) + width, a.n, a.n, 3 * width};
  }
  Index last_column(Index j) const { return std::min(j + 2 * a.width, a.n - 1); }
  void swap_rows(const Matrix<T>& x, Index j, Index first, Index last) const {
    if (swaps[j] != j) std::swap_ranges(&x(j, first), &x(j, last) + 1, &x(swaps[j], first));
  }

  Pivoted(Worker& worker, const Matrix<T>& bands)
      : a(bands), lu(blank(worker)), swaps(worker.array<Index>(a.n)) {
    for (Index j = 0; j < a.n; ++j) {
      for (Index i = j; i <= a.last_row(j); ++i) lu(i, j) = lu(j, i) = a(i, j);
    }
    for (Index j = 0; j < a.n; ++j) {
      swaps[j] = j;
      for (Index i = j + 1; i <= a.last_row(j); ++i) {
        if (std::abs(lu(i, j)) > std::abs(lu(swaps[j], j))) swaps[j] = i;
      }
      swap_rows(lu, j, j, last_column(j));
      for (Index i = j + 1; i <= a.last_row(j); ++i) {
        const T ratio = lu(i, j) /= lu(j, j) == 0 ? 1 : lu(j, j);
        for (Index c = j + 1; c <= last_column(j); ++c) lu.row(i)[c] -= ratio * lu.row(j)[c];
      }
    }
  }

  void solve(const Matrix<T>& x) const {
    const auto subtract = [&](Index i, Index j) {
      for (Index c = 0; c < x.columns; ++c) x.row(i)[c] -= lu(i, j) * x.row(j)[c];
    };
    for (Index j = 0; j < a.n; ++j) {
      swap_rows(x, j, 0, x.columns - 1);
      for (Index i = j + 1; i <= a.last_row(j); ++i) subtract(i, j);
    }
    for (Index i = a.n - 1; i >= 0; --i) {
      for (Index j = last_column(i); j > i; --j) subtract(i, j);
      for (Index c = 0; c < x.columns; ++c) x.row(i)[c] /= lu(i, i);
    }
  }

  // The gradient of log |det| in the bands, by taking the steps of the elimination backwards.
  void logdet_gradient(Worker& worker, const Band<T>& found) const {
    const Matrix<T> bar = blank(worker);
    for (Index j = a.n - 1; j >= 0; --j) {
      const Index count = last_column(j) - j;
      bar(j, j) = 1 / lu(j, j);
      for (Index i = j + 1; i <= a.last_row(j); ++i) {
        bar(i, j) = -dot(&bar(i, j + 1), &lu(j, j + 1), count) / lu(j, j);
        for (Index c = j; c <= j + count; ++c) bar.row(j)[c] -= lu(i, j) * bar.row(i)[c];
      }
      swap_rows(bar, j, j, j + count);
    }
    found.clear_padding();
    for (Index j = 0; j < a.n; ++j) {
      for (Index i = j; i <= a.last_row(j); ++i) found(i, j) = bar(i, j) + (i > j ? bar(j, i) : 0);
    }
  }
};

template <class T>
void band_pivoted_solve(Call& call) {
  const auto matrices = operand<T>(call, "pn"), sides = operand<T>(call, "nk");
  const auto solutions = result<T>(call, "nk");
  const auto member = [](Worker& worker, const Matrix<T>& bands, const Matrix<T>& b,
                         const Matrix<T>& x) {
    assign(x, b);
    if (x && x.columns > 0) Pivoted<T>(worker, bands).solve(x);
  };
  for_members(call, work_of(call), member, matrices, sides, solutions);
}

template <class T>
void band_pivoted_logdet(Call& call) {
  const auto matrices = operand<T>(call, "pn");
  const auto logdets = result<T>(call, ""), gradients = result<T>(call, "pn");
  const auto member = [](Worker& worker, const Matrix<T>& bands, const Matrix<T>& logdet,
                         const Matrix<T>& gradient) {
    const Pivoted<T> found(worker, bands);
    double logs = 0;
    for (Index i = 0; i < found.a.n; ++i) logs += std::log(std::abs(double(found.lu(i, i))));
    if (logdet) logdet[0] = T(logs);
    if (gradient) found.logdet_gradient(worker, Band<T>(gradient));
  };
  for_members(call, work_of(call), member, matrices, logdets, gradients);
}

}  // namespace

bool run_bands(std::string_view name, Call& call) {
  return run_among(name, call,
                   {TANGENTS_KERNEL(band_cholesky), TANGENTS_KERNEL(band_change),
                    TANGENTS_KERNEL(band_takahashi), TANGENTS_KERNEL(band_inverse),
                    TANGENTS_KERNEL(band_substitute), TANGENTS_KERNEL(band_pivoted_solve),
                    TANGENTS_KERNEL(band_pivoted_logdet), TANGENTS_KERNEL(band_scaled),
                    TANGENTS_KERNEL(band_product), TANGENTS_KERNEL(band_product_gradient),
                    TANGENTS_KERNEL(band_paired), TANGENTS_KERNEL(band_paired_gradient)});
}

}  // namespace tangents::TANGENTS_VECTORS
