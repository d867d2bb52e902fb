// Products, triangular solves and the Cholesky factorisation, which all the kernels are made of.
//
// Each is given here as plain loops. Those serve `Lanes` and tiny matrices, and say what the
// blocked versions in `algebra.cpp` compute.
#pragma once

#include "matrix.h"

namespace tangents::TANGENTS_VECTORS {

// Whether a product is added to the result, or replaces it.
enum class Mode : std::uint8_t { replace, add };

namespace blocked {

template <class T>
void multiply(const Matrix<T>& c, Mode mode, T scale, const Matrix<T>& a, const Matrix<T>& b,
              const Threads& threads);
template <class T>
void solve(const Matrix<T>& a, const Matrix<T>& b, const Threads& threads);
template <class T>
void cholesky(const Matrix<T>& a, const Threads& threads);

}  // namespace blocked

// The range of k for which a(i, k) b(k, j) may not be zero, for some i in [top, bottom) and some j
// in [left, right).
template <class T>
std::pair<Index, Index> inner_range(const Matrix<T>& a, Index top, Index bottom, const Matrix<T>& b,
                                    Index left, Index right) {
  return {std::max(a.part == Part::upper ? top : 0, b.part == Part::lower ? left : 0),
          std::min({a.columns, a.part == Part::lower ? bottom : a.columns,
                    b.part == Part::upper ? right : a.columns})};
}

// c = `scale` a b, or c += that. If c is `lower`, the entries above its diagonal are left
// undefined.
template <class T>
void multiply(const Matrix<T>& c, Mode mode, double scale, const Matrix<T>& a, const Matrix<T>& b,
              const Threads& threads = {}) {
  if constexpr (is_scalar<T>) {
    if (c.rows * c.columns * (a.columns + 1) > 24) {
      blocked::multiply(c, mode, static_cast<T>(scale), a, b, threads);
      return;
    }
  }
  for (Index i = 0; i < c.rows; ++i) {
    for (Index j = 0; j < (c.part == Part::lower ? i + 1 : c.columns); ++j) {
      const auto [start, stop] = inner_range(a, i, i + 1, b, j, j + 1);
      T sum{};
      for (Index k = start; k < stop; ++k) sum += a(i, k) * b(k, j);
      c(i, j) = (mode == Mode::add ? c(i, j) : T{}) + constant<T>(scale) * sum;
    }
  }
}

template <class T>
void multiply(const Matrix<T>& c, const Matrix<T>& a, const Matrix<T>& b,
              const Threads& threads = {}) {
  multiply(c, Mode::replace, 1, a, b, threads);
}

// b = a⁻¹ b, by substitution, for an a that is `lower` or `upper`. If b is `upper`, only that part
// of the solution is found.
template <class T>
void solve(const Matrix<T>& a, const Matrix<T>& b, const Threads& threads = {}) {
  const Index n = a.rows;
  if constexpr (is_scalar<T>) {
    if (n * n * b.columns > 32) {
      blocked::solve(a, b, threads);
      return;
    }
  }
  const bool is_lower = a.part == Part::lower, is_part = b.part == Part::upper;
  for (Index step = 0; step < n; ++step) {
    const Index i = is_lower ? step : n - 1 - step;
    for (Index j = is_part ? i : 0; j < b.columns; ++j) {
      const Index stop = is_lower ? i : is_part ? j + 1 : n;
      T rest = b(i, j);
      for (Index k = is_lower ? 0 : i + 1; k < stop; ++k) rest -= a(i, k) * b(k, j);
      b(i, j) = rest / a(i, i);
    }
  }
}

// x = x a⁻¹.
template <class T>
void divide(const Matrix<T>& x, const Matrix<T>& a, const Threads& threads = {}) {
  solve(a.transposed(), x.transposed(), threads);
}

// The W with W L = I. Solving L W = I would round differently. Gradients multiply by W from the
// left, so it is W L − I that must be small, or they lose digits on ill-conditioned matrices.
template <class T>
void invert(const Matrix<T>& inverse, const Matrix<T>& factor, const Threads& threads = {}) {
  fill(inverse, T{});
  for (Index i = 0; i < inverse.rows; ++i) inverse(i, i) = constant<T>(1);
  divide(inverse.lower(), factor.lower(), threads);
}

// Replaces the lower triangle of a by its Cholesky factor, and leaves the rest undefined. If there
// is no factor, some pivot is not a positive number.
template <class T>
void cholesky(const Matrix<T>& a, const Threads& threads = {}) {
  if constexpr (is_scalar<T>) {
    if (a.rows > 8) {
      blocked::cholesky(a, threads);
      return;
    }
  }
  for (Index j = 0; j < a.rows; ++j) {
    for (Index i = j; i < a.rows; ++i) {
      T rest = a(i, j);
      for (Index k = 0; k < j; ++k) rest -= a(i, k) * a(j, k);
      a(i, j) = i == j ? square_root(rest) : rest / a(j, j);
    }
  }
}

// Whether every pivot is a positive number. A bad entry anywhere in a matrix spoils the pivot of
// its row.
template <class T>
Flag<T> has_pivots(const Matrix<T>& factor) {
  Flag<T> found = T{} == 0;
  for (Index i = 0; i < factor.rows; ++i) {
    found = found && factor(i, i) > 0 && factor(i, i) <= Limits<T>::max();
  }
  return found;
}

template <class T>
T dot(const T* x, const T* y, Index count) {
  Index i = 0;
  T sum{};
  if constexpr (is_scalar<T>) {
    if (count == 1) return x[0] * y[0];
    Lanes<T> sums{};
    for (; i + lane_count<T> <= count; i += lane_count<T>) {
      sums += load<Lanes<T>>(x + i) * load<Lanes<T>>(y + i);
    }
    if (i > 0) sum = total(sums);
  }
  for (; i < count; ++i) sum += x[i] * y[i];
  return sum;
}

// `is_clear_of_rounding` in `singularity.py`. `solve(x, transposed)` replaces x by L⁻¹ x or L⁻ᵀ x.
// The rough measure is enough if it is below the limit by more than it could be off.
template <class T, class F>
bool is_clear_of_rounding(Worker& worker, Index n, const F& solve) {
  constexpr Index count = 4;
  constexpr T limit = 1 / least_definite_eigenvalue<T>;
  const Worker::Scope scope(worker);
  const Matrix<T> images = worker.matrix<T>(n, std::min(n, count));
  assign(images, [&](Index i, Index j) -> T {
    if (n <= count) return i == j ? std::sqrt(T(n)) : 0;
    auto x = static_cast<std::uint32_t>(i * count + j + 1);
    for (const std::uint32_t odd : {0x9E3779B1U, 0x85EBCA6BU, 0xC2B2AE35U})
      x = (x ^ x >> 15U) * odd;
    return T(x >> 24U) * T(std::sqrt(12.0) / 255) - T(std::sqrt(3.0));
  });
  solve(images, false);
  std::pair<T, Index> largest(0, 0);
  for (Index i = 0; i < n; ++i) {
    const T rough = dot(images.row(i), images.row(i), images.columns) / T(images.columns);
    if (!(rough < 8 * limit)) return false;
    if (rough > largest.first) largest = {rough, i};
  }
  if (largest.first < limit / 1000) return true;
  const Matrix<T> row = packed(images.data, n, 1);
  assign(row, [&](Index i, Index) { return i == largest.second; });
  solve(row, true);
  return dot(row.data, row.data, n) < limit;
}

// L, L⁻ᵀ and A L⁻ᵀ in place of A, where L Lᵀ = AᵀA + diag. `orthonormal.py` gives the method.
template <class T>
void orthonormalise(Worker& worker, const Matrix<T>& a, const T* diag, const Matrix<T>& factor,
                    const Matrix<T>& inverse);

}  // namespace tangents::TANGENTS_VECTORS
