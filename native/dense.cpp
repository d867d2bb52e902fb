// Batched Cholesky factorisations, with and without pivots, triangular solves and QR
// factorisations.

#include "algebra.h"
#include "kernel.h"

namespace tangents::TANGENTS_VECTORS {
namespace {

// Divides a by the transpose of `factor`, if that is given. Then adds aᵀa to `gram`, if that is.
// Rows are taken in chunks that stay in the cache, and whose sums are short.
template <class T>
void sweep(Worker& worker, const Matrix<T>& a, const Matrix<T>& factor, const Matrix<T>& gram) {
  constexpr Index chunk = 256;
  const Worker::Scope scope(worker);
  const Index k = a.columns, runs = std::clamp<Index>(a.rows / (16 * chunk), 1, 16);
  const Matrix<double> sums = packed(worker.zeros<double>(runs * k * k), runs, k * k);
  const Matrix<T> terms = worker.matrix<T>(runs * k, k);
  const Threads inner = runs == 1 ? worker.threads : Threads{};
  worker.threads.for_each(runs, double(a.rows * k) * double(3 * k + 60), [&](Index run) {
    const Matrix<T> term = terms.some_rows(run * k, k);
    const Index stop = a.rows * (run + 1) / runs;
    for (Index top = a.rows * run / runs; top < stop; top += chunk) {
      const Matrix<T> rows = a.some_rows(top, std::min(chunk, stop - top));
      if (factor) divide(rows, factor.lower().transposed(), inner);
      if (!gram) continue;
      multiply(term.lower(), rows.transposed(), rows, inner);
      for_lower(k, [&](Index i, Index j) { sums(run, i * k + j) += term(i, j); });
    }
  });
  if (!gram) return;
  for_lower(k, [&](Index i, Index j) {
    double sum = gram(i, j);
    for (Index run = 0; run < runs; ++run) sum += sums(run, i * k + j);
    gram(i, j) = static_cast<T>(sum);
  });
}

}  // namespace

template <class T>
void orthonormalise(Worker& worker, const Matrix<T>& a, const T* diag, const Matrix<T>& factor,
                    const Matrix<T>& inverse) {
  constexpr int most_steps = 40;
  const Worker::Scope scope(worker);
  const Index k = a.columns;
  const Matrix<T> step = worker.matrix<T>(k, k), root = worker.matrix<T>(k, k);
  const Matrix<T> spare = worker.matrix<T>(k, k);
  T* norms = worker.array<T>(k);
  const auto identity = [](Index i, Index j) { return T(i == j); };
  assign(factor, identity);
  assign(inverse, identity);
  T shift = 0;
  for (int count = 0; count <= most_steps; ++count) {
    assign(spare, [&](Index i, Index j) { return std::sqrt(diag[i]) * inverse(i, j); });
    multiply(root, spare.transposed(), spare, worker.threads);
    sweep(worker, a, count > 0 ? step : Matrix<T>{}, root);
    for (Index i = 0; i < k; ++i) norms[i] = std::sqrt(root(i, i));
    bool is_number = true;
    for_lower(k, [&](Index i, Index j) {
      root(i, j) = root(i, j) / norms[i] / norms[j] + (i == j ? shift : 0);
      is_number &= std::isfinite(root(i, j));
    });
    if (!is_number) break;
    cholesky(root, worker.threads);
    const bool failed = !has_pivots(root);
    if (failed) assign(root, identity);
    clear_upper(root);
    invert(spare, root, worker.threads);
    T spread = 0;
    for (Index i = 0; i < k; ++i) spread += dot(spare.row(i), spare.row(i), i + 1);

    assign(step, [&](Index i, Index j) { return norms[i] * root(i, j); });
    divide(inverse, step.lower().transposed(), worker.threads);
    assign(spare, factor);
    multiply(factor, spare.lower(), step.lower(), worker.threads);
    if (spread < T(2 * k + 2) && !failed && shift == 0) {
      sweep(worker, a, step, {});
      return;
    }
    // Where rounding made the Gram matrix indefinite, try again with a larger diagonal.
    shift = failed ? 32 * std::max(shift, Limits<T>::epsilon()) : 0;
  }
  for (const Matrix<T>& found : {a, factor, inverse}) fill(found, not_a_number<T>());
}

template void orthonormalise(Worker&, const Matrix<float>&, const float*, const Matrix<float>&,
                             const Matrix<float>&);
template void orthonormalise(Worker&, const Matrix<double>&, const double*, const Matrix<double>&,
                             const Matrix<double>&);

namespace {

template <class T>
void dense_cholesky(Call& call) {
  const auto matrices = operand<T>(call, "nn");
  const auto factors = result<T>(call, "nn");
  const auto member = [](Worker& worker, const auto& a, const auto& factor) {
    if (!factor) return;
    const auto found = worker.copy(a);
    cholesky(found, worker.threads);
    const auto valid = one_or_nan<EntryOf<decltype(a)>>(has_pivots(found));
    assign(factor, [&](Index i, Index j) { return j <= i ? valid * found(i, j) : valid * 0; });
  };
  const auto n = double(call.size('n'));
  for_members_in_lanes(call, n * n * (n + 60), member, matrices, factors);
}

// Whether the matrix that a lower factor came from is definite by more than rounding.
template <class T>
void dense_clear_pivots(Call& call) {
  const auto factors = operand<T>(call, "nn");
  const auto flags = result<bool>(call, "");
  const Index n = call.size('n');
  const auto member = [&](Worker& worker, const Matrix<T>& factor, const Matrix<bool>& is_clear) {
    const Matrix<T> balanced = worker.matrix<T>(n, n).lower();
    for (Index i = 0; i < n; ++i) {
      T *row = balanced.row(i), largest = 0;
      for (Index j = 0; j < n; ++j) largest = std::max(largest, std::abs(factor(i, j)));
      for (Index j = 0; j < n; ++j) row[j] = factor(i, j) / largest;
      const T norm = std::sqrt(dot(row, row, n));
      for (Index j = 0; j < n; ++j) row[j] /= norm;
    }
    const auto apply = [&](const Matrix<T>& x, bool transposed) {
      solve(transposed ? balanced.transposed() : balanced, x, worker.threads);
    };
    if (is_clear) is_clear[0] = is_clear_of_rounding<T>(worker, n, apply);
  };
  for_members(call, 30 * double(n * n) + 1000, member, factors, flags);
}

// A covariance that may be singular, with a unit diagonal. `rank.py` gives the methods.
template <class T>
struct Correlations {
  Matrix<T> matrix;
  T *deviations, *shares;

  Correlations(Worker& worker, const Matrix<T>& a)
      : matrix(worker.matrix<T>(a.rows, a.rows)),
        deviations(worker.array<T>(a.rows)),
        shares(worker.array<T>(a.rows)) {
    T* scale = worker.array<T>(a.rows);
    for (Index i = 0; i < a.rows; ++i) {
      deviations[i] = std::sqrt(std::max(a(i, i), T{}));
      scale[i] = a(i, i) > 0 ? 1 / deviations[i] : 0;
    }
    assign(matrix, [&](Index i, Index j) { return a(i, j) * scale[i] * scale[j]; });
  }

  // Each column is in the place of its pivot. It stops once no share is above `least`.
  void find_pivoted_root(const Matrix<T>& root, T least) const {
    const Index n = root.rows;
    fill(root, T{});
    for (Index i = 0; i < n; ++i) shares[i] = matrix(i, i);
    for (Index step = 0; step < n; ++step) {
      const T largest = *std::max_element(shares, shares + n);
      if (std::any_of(shares, shares + n, [](T x) { return std::isnan(x); })) return;
      const auto is_large = [&](T share) { return share >= T(0.3) * largest && share > least; };
      const Index pivot = std::find_if(shares, shares + n, is_large) - shares;
      if (pivot == n) return;
      const T scale = 1 / std::sqrt(shares[pivot]);
      // The pivot's own row comes last, since the others read it as it was.
      for (Index next = 1; next <= n; ++next) {
        const Index i = pivot + next - (pivot + next < n ? 0 : n);
        root(i, pivot) = (matrix(i, pivot) - dot(root.row(i), root.row(pivot), n)) * scale;
        shares[i] -= root(i, pivot) * root(i, pivot);
      }
      shares[pivot] = 0;
    }
  }

  void restore_units(const Matrix<T>& root) const {
    assign(root, [&](Index i, Index j) { return deviations[i] * root(i, j); });
  }
};

template <class T>
void dense_pivoted_root(Call& call) {
  const auto matrices = operand<T>(call, "nn"), leasts = operand<T>(call, "");
  const auto roots = result<T>(call, "nn");
  const auto masks = result<bool>(call, "n");
  const Index n = call.size('n');
  const auto member = [&](Worker& worker, const Matrix<T>& a, const Matrix<T>& least,
                          const Matrix<T>& wanted, const Matrix<bool>& kept) {
    const Correlations<T> found(worker, a);
    const Matrix<T> root = wanted ? wanted : worker.matrix<T>(n, n);
    found.find_pivoted_root(root, least[0]);
    assign(kept, [&](Index, Index i) { return root(i, i) != 0; });
    found.restore_units(root);
  };
  for_members(call, 4 * double(n * n) * double(n + 100), member, matrices, leasts, roots, masks);
}

// `is_semidefinite` in `triangular.py`. It overwrites `lifted`.
template <class T>
bool is_semidefinite(Worker& worker, const Matrix<T>& a, const Matrix<T>& lifted) {
  const Index n = a.rows;
  const T tiny = T(n) * Limits<T>::min(), lift = 2 * std::sqrt(T(n)) * least_nonzero_eigenvalue<T>;
  T* scale = worker.array<T>(n);
  for (Index i = 0; i < n; ++i) scale[i] = scale_of_variance(a(i, i) + tiny);
  assign(lifted, [&](Index i, Index j) {
    return (a(i, j) + (i == j ? tiny : 0)) * scale[i] * scale[j] + (i == j ? lift : 0);
  });
  cholesky(lifted, worker.threads);
  return has_pivots(lifted);
}

template <class T>
void dense_root(Call& call) {
  const auto matrices = operand<T>(call, "nn");
  const auto roots = result<T>(call, "nn");
  const auto flags = result<bool>(call, "");
  const Index n = call.size('n');
  const T least_pivot = std::pow(Limits<T>::epsilon(), T(0.125));
  const auto member = [&](Worker& worker, const Matrix<T>& a, const Matrix<T>& root,
                          const Matrix<bool>& exists) {
    const Correlations<T> found(worker, a);
    const Matrix<T> factor = worker.copy(found.matrix);
    cholesky(factor, worker.threads);
    const bool is_plain = has_pivots(factor);
    bool is_far = is_plain;
    for (Index i = 0; i < n; ++i) is_far &= factor(i, i) > least_pivot;
    if (is_far) {
      assign(root, [&](Index i, Index j) { return j <= i ? factor(i, j) : T{}; });
    } else if (root) {
      found.find_pivoted_root(root, std::sqrt(T(n)) * least_nonzero_eigenvalue<T>);
    }
    found.restore_units(root);
    if (exists) exists[0] = is_plain || is_semidefinite(worker, a, factor);
  };
  for_members(call, double(n * n) * double(n + 300), member, matrices, roots, flags);
}

template <class T>
void dense_solve(Call& call) {
  const auto triangles = operand<T>(call, "nn"), sides = operand<T>(call, "nk");
  const auto solutions = result<T>(call, "nk");
  const bool is_lower = call.flag("lower");
  const auto member = [&](Worker& worker, const auto& a, const auto& b, const auto& x) {
    if (!x) return;
    assign(x, b);
    solve(is_lower ? a.lower() : a.upper(), x, worker.threads);
  };
  const auto n = double(call.size('n')), k = double(call.size('k'));
  for_members_in_lanes(call, n * (n + 30) * (k + 10), member, triangles, sides, solutions);
}

template <class T>
void dense_orthonormal(Call& call) {
  const auto matrices = operand<T>(call, "nk"), diags = operand<T>(call, "k");
  const auto bases = result<T>(call, "nk"), factors = result<T>(call, "kk");
  const auto inverses = result<T>(call, "kk");
  const Index n = call.size('n'), k = call.size('k');
  const auto member = [&](Worker& worker, const Matrix<T>& a, const Matrix<T>& diag,
                          const Matrix<T>& basis, const Matrix<T>& factor,
                          const Matrix<T>& inverse) {
    const Matrix<T> own = basis ? basis : worker.matrix<T>(n, k);
    assign(own, a);
    orthonormalise(worker, own, diag.data, factor ? factor : worker.matrix<T>(k, k),
                   inverse ? inverse : worker.matrix<T>(k, k));
  };
  const double work = 6 * double(n + 3 * k) * double(k * (k + 20)) + 3e4;
  for_members(call, work, member, matrices, diags, bases, factors, inverses);
}

// Many small positive definite systems, with one in each column. The rows of a matrix are its lower
// triangle, row after row. So each entry of several systems already lies in one vector.
template <class T>
void packed_solve(Call& call) {
  const auto matrices = operand<T>(call, "tc"), sides = operand<T>(call, "wc");
  const auto solutions = result<T>(call, "wc");
  const Index w = call.size('w'), c = call.size('c');
  require(call.size('t') == w * (w + 1) / 2, "a triangle has the wrong number of entries");
  constexpr Index width = lane_count<T>;
  const Index groups = (c + width - 1) / width;
  const auto group = [&](Worker& worker, Index item) {
    const Index member = item / groups, left = item % groups * width;
    const Index count = std::min(width, c - left);
    const auto lanes = [&](const Matrix<T>& from, Index row) {
      if (count == width) return load<Lanes<T>>(from.row(row) + left);
      Lanes<T> found{};
      for (Index lane = 0; lane < count; ++lane) found[lane] = from(row, left + lane);
      return found;
    };
    const Matrix<T> triangles = matrices[member], given = sides[member], found = solutions[member];
    const auto a = worker.matrix<Lanes<T>>(w, w), x = worker.matrix<Lanes<T>>(w, 1);
    for_lower(w, [&](Index i, Index j) { a(i, j) = lanes(triangles, i * (i + 1) / 2 + j); });
    cholesky(a);
    Lanes<T> valid = constant<Lanes<T>>(1);
    for (Index i = 0; i < w; ++i) {
      const Lanes<T> least = least_nonzero_eigenvalue<T> * lanes(triangles, i * (i + 3) / 2);
      valid *= one_or_nan<Lanes<T>>(a(i, i) * a(i, i) > least);
      x(i, 0) = lanes(given, i);
    }
    solve(a.lower(), x);
    solve(a.lower().transposed(), x);
    for (Index i = 0; i < w && found; ++i) {
      const Lanes<T> entries = valid * x(i, 0);
      std::memcpy(found.row(i) + left, &entries, count * sizeof(T));
    }
  };
  for_items(call.threads(), call.members() * groups, double(width * w * w * (w + 60)), group);
}

}  // namespace

bool run_dense(std::string_view name, Call& call) {
  return run_among(name, call,
                   {TANGENTS_KERNEL(dense_cholesky), TANGENTS_KERNEL(dense_clear_pivots),
                    TANGENTS_KERNEL(dense_pivoted_root), TANGENTS_KERNEL(dense_root),
                    TANGENTS_KERNEL(dense_solve), TANGENTS_KERNEL(dense_orthonormal),
                    TANGENTS_KERNEL(packed_solve)});
}

}  // namespace tangents::TANGENTS_VECTORS
