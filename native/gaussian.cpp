// KL divergence and log-density of dense Gaussians, with their gradients. `gaussian.py` derives the
// formulas, and its letters are used here. T is a number, or `Lanes` of several members' numbers.

#include "algebra.h"
#include "kernel.h"

namespace tangents::TANGENTS_VECTORS {
namespace {

// The factor L of a covariance, and W = L⁻¹, after each coordinate is multiplied by its `scale`.
template <class T>
struct Root {
  T* scale;
  Matrix<T> factor, inverse;
  T valid{};  // 1, or NaN unless the covariance is definite by more than rounding

  Root(Worker& worker, Index n)
      : scale(worker.array<T>(n)),
        factor(worker.matrix<T>(n, n).lower()),
        inverse(worker.matrix<T>(n, n).lower()) {}

  // Half of entry (i, j) of a matrix, in these units.
  T half_entry(const Matrix<T>& a, Index i, Index j) const {
    return a.row(i)[j] * (scale[i] * (scale[j] * constant<T>(0.5)));
  }

  // A factor that the user holds has lost nothing to a factorisation, so any pivots will do.
  void read_factor(const Matrix<T>& given, bool needs_inverse, const Threads& threads) {
    for (Index i = 0; i < given.rows; ++i) scale[i] = scale_of_deviation(given(i, i));
    assign(factor, [&](Index i, Index j) { return j <= i ? scale[i] * given(i, j) : T{}; });
    valid = one_or_nan<T>(has_pivots(factor));
    if (needs_inverse) invert(inverse, factor, threads);
  }

  // A pivot that is made of rounding shows in the norm of its row of W. If W has no other use, a
  // few solves find the largest norm for less.
  void read_matrix(const Matrix<T>& given, bool needs_inverse, const Threads& threads) {
    const Index n = given.rows;
    for (Index i = 0; i < n; ++i) scale[i] = scale_of_variance(given(i, i));
    symmetrise(factor, threads, [&](Index i, Index j) { return half_entry(given, i, j); });
    cholesky(factor, threads);
    clear_upper(factor);
    if constexpr (is_scalar<T>) {
      if (!needs_inverse && n > 32) {
        Worker worker;
        const auto apply = [&](const Matrix<T>& x, bool transposed) {
          solve(transposed ? factor.transposed() : factor, x);
        };
        valid = one_or_nan<T>(has_pivots(factor) && is_clear_of_rounding<T>(worker, n, apply));
        return;
      }
    }
    invert(inverse, factor, threads);
    Flag<T> is_definite = has_pivots(factor);
    for (Index i = 0; i < n; ++i) {
      const T squares = dot(inverse.row(i), inverse.row(i), i + 1);
      is_definite = is_definite && squares < 1 / least_definite_eigenvalue<T>;
    }
    valid = one_or_nan<T>(is_definite);
  }

  // For each row x of `offsets`: ½‖z‖² with z = W x, then z, and Wᵀ z. All are NaN unless `valid`.
  void whiten(Worker& worker, const Matrix<T>& offsets, const Matrix<T>& half_squares,
              const Matrix<T>& whitened, const Matrix<T>& solved) const {
    const Worker::Scope scope(worker);
    const Index n = factor.rows, k = offsets.rows;
    const Matrix<T> x = worker.matrix<T>(k, n), z = whitened ? whitened : worker.matrix<T>(k, n);
    assign(x, [&](Index i, Index j) { return offsets(i, j) * (scale[j] * valid); });
    multiply(z, x, inverse.transposed(), worker.threads);
    for (Index i = 0; i < k && half_squares; ++i) half_squares[i] = dot(z.row(i), z.row(i), n) / 2;
    if (solved) multiply(solved, z, inverse, worker.threads);
  }
};

template <class T>
struct Pair {
  Root<T> p, q;
  T *to_q_units, *ratios;  // what multiplies a coordinate in p's units; r
  Matrix<T> deviation;     // Δ. It takes the place of Wp, which serves only to check p.
  Index n;
  const Threads& threads;

  Pair(Worker& worker, Index size)
      : p(worker, size),
        q(worker, size),
        to_q_units(worker.array<T>(size)),
        ratios(worker.array<T>(size)),
        deviation(p.inverse),
        n(size),
        threads(worker.threads) {}

  void read(const Matrix<T>& of_p, bool p_is_factor, const Matrix<T>& of_q, bool q_is_factor) {
    const auto read_side = [&](Index side) {
      const auto into = [&](Root<T>& root, const Matrix<T>& given, bool is_factor) {
        is_factor ? root.read_factor(given, side == 1, threads)
                  : root.read_matrix(given, side == 1, threads);
      };
      side == 0 ? into(p, of_p, p_is_factor) : into(q, of_q, q_is_factor);
    };
    if constexpr (is_scalar<T>) {
      threads.for_each(2, double(n * n) * double(n + 30), read_side);
    } else {  // the compiler forgets every size that another thread could see
      read_side(0);
      read_side(1);
    }
    // The value and every gradient are made of Δ, so a NaN in Δ marks them all as invalid.
    q.valid *= p.valid;
    for (Index i = 0; i < n; ++i) {
      to_q_units[i] = q.valid * q.scale[i] / p.scale[i];
      ratios[i] = p.factor(i, i) / q.factor(i, i) * to_q_units[i];
    }
    if (p_is_factor || q_is_factor) {
      subtract_factors();
    } else {
      subtract_matrices(of_p, of_q);
    }
  }

  // Δ = Wq (Lp − Lq). From here on, the storage of Lq is spare.
  void subtract_factors() const {
    for_lower(n, [&](Index i, Index j) {
      q.factor(i, j) = to_q_units[i] * p.factor(i, j) - q.factor(i, j);
    });
    multiply(deviation, q.inverse, q.factor, threads);
    clear_upper(deviation);
  }

  // Δ from Wq (Σp − Σq) Wpᵀ. That cancels where a ratio is small, and then Σq is left out.
  void subtract_matrices(const Matrix<T>& of_p, const Matrix<T>& of_q) const {
    T spread{};
    for (Index i = 0; i < n; ++i) spread += 1 / (ratios[i] * ratios[i]);
    const auto is_near = spread < constant<T>(4 * double(n));
    const T sign = is_near ? constant<T>(-1) : T{};
    const auto half = [&](Index i, Index j) {
      return q.half_entry(of_p, i, j) + sign * q.half_entry(of_q, i, j);
    };
    const Matrix<T> middle = q.factor.block(0, 0, n, n);
    symmetrise(middle, threads, half);
    multiply(deviation, q.inverse, middle, threads);
    for (Index i = 0; i < n; ++i) middle(0, i) = 1 / to_q_units[i];
    for (Index i = 0; i < n; ++i) {
      for (Index j = 0; j < n; ++j) deviation(i, j) = j <= i ? deviation(i, j) * middle(0, j) : T{};
    }
    divide(deviation, p.factor.transposed(), threads);
    for (Index i = 0; i < n; ++i) {
      const T r = ratios[i];
      deviation(i, i) = is_near ? deviation(i, i) * (r / (1 + r)) : r - 1;
    }
  }

  // The divergence, and tr(Σq⁻¹ Σp) − n.
  std::pair<T, T> sums() const {
    Sum<T> value{}, excess{};
    for (Index i = 0; i < n; ++i) {
      const T e = deviation(i, i), squares = dot(deviation.row(i), deviation.row(i), i + 1);
      value += squares / 2 + excess_over_log(e, ratios[i]);
      excess += squares + 2 * e;
    }
    return {static_cast<T>(value), static_cast<T>(excess)};
  }

  void gradient_in_p(const Matrix<T>& found, bool is_factor) const {
    if (is_factor) {
      multiply(found.lower(), q.inverse.transposed(), deviation, threads);
      assign(found, [&](Index i, Index j) { return j <= i ? q.scale[i] * found(i, j) : T{}; });
      for (Index i = 0; i < n; ++i) found(i, i) += deviation(i, i) * (p.scale[i] / p.factor(i, i));
      return;
    }
    const Matrix<T> difference = q.factor, mean = p.factor;  // Wq − Wp, and their mean
    assign(difference, deviation);
    divide(difference, p.factor, threads);
    for_lower(n, [&](Index i, Index j) {
      mean(i, j) = q.inverse(i, j) * to_q_units[j] - difference(i, j) / 2;
    });
    multiply(found, mean.transposed(), difference, threads);
    symmetrise(found, threads, [&](Index i, Index j) { return p.half_entry(found, i, j); });
  }

  // That in a matrix is left in q's units. It uses the storage of Lp, so it comes last.
  void gradient_in_q(const Matrix<T>& found, bool is_factor) const {
    const Matrix<T> m = q.factor, half = p.factor;
    assign(m, deviation);
    for (Index i = 0; i < n; ++i) m(i, i) *= 2;
    multiply(m, Mode::add, 1, deviation, deviation.transposed(), threads);
    clear_upper(m);
    if (is_factor) {
      multiply(found.lower(), q.inverse.transposed(), m, threads);
      assign(found, [&](Index i, Index j) { return j <= i ? -q.scale[i] * found(i, j) : T{}; });
      return;
    }
    // M is this triangle plus its transpose, and products of triangles are cheaper.
    for (Index i = 0; i < n; ++i) m(i, i) /= 2;
    multiply(half, m, q.inverse, threads);
    clear_upper(half);
    multiply(found, Mode::replace, -0.5, q.inverse.transposed(), half, threads);
    symmetrise(found, threads, [&](Index i, Index j) { return found.row(i)[j]; });
  }
};

template <class T>
void dense_kl(Call& call) {
  const auto all_offsets = operand<T>(call, "kn");
  const auto ps = operand<T>(call, "nn"), qs = operand<T>(call, "nn");
  const auto values = result<T>(call, ""), excesses = result<T>(call, "");
  const auto all_squares = result<T>(call, "k");
  const auto all_whitened = result<T>(call, "kn"), all_solved = result<T>(call, "kn");
  const auto in_ps = result<T>(call, "nn"), in_qs = result<T>(call, "nn");
  const auto scales = result<T>(call, "n"), whiteners = result<T>(call, "nn");
  const bool p_is_factor = call.flag("p_is_factor"), q_is_factor = call.flag("q_is_factor");
  const Index n = call.size('n');
  const auto member = [&](Worker& worker, auto offsets, auto p, auto q, auto value, auto excess,
                          auto squares, auto whitened, auto solved, auto in_p, auto in_q,
                          auto scale, auto whitener) {
    const auto of_size = [&](Index size) {
      const auto square = [&](const auto& a) { return packed(a.data, size, size); };
      const auto rows = [&](const auto& a) { return packed(a.data, a.rows, size); };
      Pair<EntryOf<decltype(p)>> pair(worker, size);
      pair.read(square(p), p_is_factor, square(q), q_is_factor);
      const auto sums = pair.sums();
      if (value) value[0] = sums.first;
      if (excess) excess[0] = sums.second;
      pair.q.whiten(worker, rows(offsets), squares, rows(whitened), rows(solved));
      if (in_p) pair.gradient_in_p(square(in_p), p_is_factor);
      if (in_q) pair.gradient_in_q(square(in_q), q_is_factor);
      if (scale) std::copy_n(pair.q.scale, size, scale.data);
      if (whitener) assign(whitener, pair.q.inverse);
    };
    if constexpr (is_scalar<EntryOf<decltype(p)>>) {
      of_size(n);
    } else {
      with_size(n, of_size);
    }
  };
  const double work = 4 * double(n * n) * double(n + call.size('k') + 60);
  for_members_in_lanes(call, work, member, all_offsets, ps, qs, values, excesses, all_squares,
                       all_whitened, all_solved, in_ps, in_qs, scales, whiteners);
}

template <class T>
void dense_density(Call& call) {
  const auto all_offsets = operand<T>(call, "kn"), covariances = operand<T>(call, "nn");
  const auto half_logdets = result<T>(call, ""), all_squares = result<T>(call, "k");
  const auto all_solved = result<T>(call, "kn"), precisions = result<T>(call, "nn");
  const Index n = call.size('n');
  const auto member = [&](Worker& worker, auto offsets, auto covariance, auto half_logdet,
                          auto squares, auto solved, auto precision) {
    using U = EntryOf<decltype(covariance)>;
    Root<U> root(worker, n);
    root.read_matrix(covariance, true, worker.threads);
    if (half_logdet) {
      Sum<U> sum{};
      for (Index i = 0; i < n; ++i) sum += logarithm(Sum<U>(root.factor(i, i) / root.scale[i]));
      half_logdet[0] = static_cast<U>(sum) * root.valid;
    }
    root.whiten(worker, offsets, squares, {}, solved);
    assign(solved, [&](Index i, Index j) { return solved(i, j) * root.scale[j]; });
    if (!precision) return;
    multiply(root.factor, root.inverse.transposed(), root.inverse, worker.threads);
    for (Index i = 0; i < n; ++i) root.factor(i, i) /= 2;
    clear_upper(root.factor);
    symmetrise(precision, worker.threads, [&](Index i, Index j) {
      return root.factor.row(i)[j] * (root.scale[i] * root.scale[j] * root.valid);
    });
  };
  const double work = double(n * n) * double(n + 4 * call.size('k') + 100);
  for_members_in_lanes(call, work, member, all_offsets, covariances, half_logdets, all_squares,
                       all_solved, precisions);
}

}  // namespace

bool run_gaussian(std::string_view name, Call& call) {
  return run_among(name, call, {TANGENTS_KERNEL(dense_kl), TANGENTS_KERNEL(dense_density)});
}

}  // namespace tangents::TANGENTS_VECTORS
