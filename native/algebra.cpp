// The blocked versions of `algebra.h`.
//
// Nearly all their work is in products of tiles. The BLAS's triangular routines are two to four
// times slower than its product at the sizes of most blocks. And a large call would wake the BLAS's
// own threads, which then spin and take cores from XLA's. So it gets tiles that are too small for
// that, and XLA's threads share out the tiles.

#include "algebra.h"

#include <climits>
#include <tuple>

namespace tangents::TANGENTS_VECTORS {
namespace {

constexpr Index widest_tile = 64;
// OpenBLAS does up to this many multiplications on the calling thread.
constexpr Index most_products = widest_tile * widest_tile * widest_tile;
// Below this many, a call to the BLAS is mostly overhead.
constexpr Index least_products = 8192;
constexpr Index longest_sum = 256;

template <class T>
struct Product {
  Matrix<T> c;
  Mode mode;
  T scale;
  Matrix<T> a, b;

  Product transposed() const {
    return {c.transposed(), mode, scale, b.transposed(), a.transposed()};
  }

  // A piece of c that the registers hold: R rows of C vectors, each of N entries.
  template <int R, int C, int N>
  void in_registers(Index top, Index left) const {
    using V = Vector<T, N>;
    V sums[R][C] = {};
    for (Index k = 0; k < a.columns; ++k) {
      for (Index i = 0; i < R; ++i) {
        for (Index j = 0; j < C; ++j)
          sums[i][j] += a(top + i, k) * load<V>(b.row(k) + left + j * N);
      }
    }
    for (Index i = 0; i < R; ++i) {
      for (Index j = 0; j < C; ++j) {
        T* to = c.row(top + i) + left + j * N;
        store<V>(to, (mode == Mode::add ? load<V>(to) : V{}) + scale * sums[i][j]);
      }
    }
  }

  // The columns from `left` on, in the widest pieces that fit. The rows of b and c are contiguous.
  template <int C = 2, int N = lane_count<T>>
  void by_rows(Index left = 0) const {
    for (; left + Index{C} * N <= c.columns; left += Index{C} * N) {
      Index top = 0;
      for (; top + 4 <= c.rows; top += 4) in_registers<4, C, N>(top, left);
      for (; top < c.rows; ++top) in_registers<1, C, N>(top, left);
    }
    if constexpr (C * N > 1) {
      if (left < c.columns) by_rows<1, C == 1 ? N / 2 : N>(left);
    }
  }

  void by_dots() const {
    assign(c, [&](Index i, Index j) {
      return (mode == Mode::add ? c(i, j) : 0) + scale * dot(a.row(i), &b(0, j), a.columns);
    });
  }

  void by_blas() const {
    const auto letter = [](const Matrix<T>& x) { return x.across == 1 ? "N" : "T"; };
    const auto step = [](const Matrix<T>& x) { return int(x.across == 1 ? x.down : x.across); };
    const int m = int(c.rows), n = int(c.columns), k = int(a.columns);
    const int of_a = step(a), of_b = step(b), of_c = step(c);
    const T kept = mode == Mode::add ? 1 : 0;
    // Fortran reads each matrix as its transpose, so the operands change places.
    std::get<Gemm<T>*>(std::tuple(sgemm, dgemm))(letter(b), letter(a), &n, &m, &k, &scale, b.data,
                                                 &of_b, a.data, &of_a, &kept, c.data, &of_c);
  }

  // For a tile, with contiguous rows in c, and contiguous rows or columns in a and b.
  void run() const {
    const Index k = a.columns, n = c.columns;
    const bool fits = std::max({a.down, a.across, b.down, b.across, c.down}) <= INT_MAX;
    if (c.rows * n * k >= least_products && std::min({c.rows, n, k}) >= 4 && fits) {
      by_blas();
    } else if (n <= 2 && k >= 8 && a.across == 1 && b.down == 1) {
      by_dots();
    } else if (n == 1 && c.down == 1 && a.down == 1) {
      transposed().by_rows();
    } else if (b.across == 1) {
      by_rows();
    } else if (c.rows < 4 && a.across == 1) {
      by_dots();
    } else {
      std::array<T, longest_sum * widest_tile> copy;
      assign(packed(copy.data(), k, n), b);
      Product{c, mode, scale, a, packed(copy.data(), k, n)}.by_rows();
    }
  }

  // One tile of c, without the terms that are known to be zero.
  void tile(Index top, Index bottom, Index left, Index right) const {
    const Index height = bottom - top, width = right - left;
    const Matrix<T> own = c.block(top, left, height, width);
    const auto [start, stop] = inner_range(a, top, bottom, b, left, right);
    if (start >= stop && mode == Mode::replace) fill(own, T{});
    for (Index k = start, length = 0; k < stop; k += length) {
      length = std::min(stop - k, longest_sum);
      if (length * height * width > most_products) length = most_products / (height * width);
      const Mode own_mode = k == start ? mode : Mode::add;
      Product{own, own_mode, scale, a.block(top, k, height, length),
              b.block(k, left, length, width)}
          .run();
    }
  }
};

// The size of the first half, which is whole vectors if it can be.
Index first_half(Index n) { return n > 16 ? (n / 2 + 7) / 8 * 8 : n / 2; }

constexpr Index most_substituted = 16;

// Substitution with a small triangle, for C vectors of N columns at a time, from `left` on.
template <class T, int C = 2, int N = lane_count<T>>
void substitute(const Matrix<T>& a, const Matrix<T>& b, Index left = 0) {
  using V = Vector<T, N>;
  constexpr Index width = Index{C} * N;
  const Index n = a.rows;
  // Read backwards, an upper triangle is a lower one.
  const bool is_lower = a.part == Part::lower;
  const Matrix<T> triangle = is_lower ? a : Matrix<T>{&a(n - 1, n - 1), n, n, -a.down, -a.across};
  const Matrix<T> right = is_lower ? b : Matrix<T>{b.row(n - 1), n, b.columns, -b.down, b.across};
  for (; left + width <= b.columns; left += width) {
    alignas(64) T x[most_substituted][width];
    for (Index i = 0; i < n; ++i) {
      for (Index j = 0; j < width; ++j) x[i][j] = right(i, left + j);
    }
    for (Index i = 0; i < n; ++i) {
      V rest[C];
      for (Index j = 0; j < C; ++j) rest[j] = load<V>(&x[i][j * N]);
      for (Index k = 0; k < i; ++k) {
        for (Index j = 0; j < C; ++j) rest[j] -= triangle(i, k) * load<V>(&x[k][j * N]);
      }
      for (Index j = 0; j < C; ++j) store<V>(&x[i][j * N], rest[j] / triangle(i, i));
    }
    for (Index i = 0; i < n; ++i) {
      for (Index j = 0; j < width; ++j) right(i, left + j) = x[i][j];
    }
  }
  if constexpr (width > 1) {
    if (left < b.columns) substitute<T, 1, C == 1 ? N / 2 : N>(a, b, left);
  }
}

template <class T>
void solve_by_halves(const Matrix<T>& a, const Matrix<T>& b) {
  const Index n = a.rows, half = first_half(n);
  if (n <= most_substituted) {
    substitute(a, b);
    return;
  }
  std::pair first(Index{0}, half), second(half, n - half);
  if (a.part == Part::upper) std::swap(first, second);
  const auto solve_rows = [&](Index start, Index count) {
    Matrix<T> corner = a.block(start, start, count, count);
    corner.part = a.part;
    solve_by_halves(corner, b.some_rows(start, count));
  };
  const auto [done, done_count] = first;
  const auto [rest, rest_count] = second;
  solve_rows(done, done_count);
  multiply(b.some_rows(rest, rest_count), Mode::add, -1,
           a.block(rest, done, rest_count, done_count), b.some_rows(done, done_count));
  solve_rows(rest, rest_count);
}

// A smaller tile wastes less on the zeros of a triangle, and a larger one multiplies faster.
Index tile_for_triangles(Index n) { return n <= 96 ? 16 : n <= 640 ? 32 : widest_tile; }

}  // namespace

template <class T>
void blocked::multiply(const Matrix<T>& c, Mode mode, T scale, const Matrix<T>& a,
                       const Matrix<T>& b, const Threads& threads) {
  const Product<T> given{c, mode, scale, a, b};
  const Product<T> product = c.across == 1 ? given : given.transposed();
  const Index m = product.c.rows, n = product.c.columns;
  const bool is_whole = a.part == Part::whole && b.part == Part::whole && c.part == Part::whole;
  const Index side = is_whole ? widest_tile : tile_for_triangles(std::max({m, n, a.columns}));
  if (m <= side && n <= side) {
    product.tile(0, m, 0, n);
    return;
  }
  const Index across = (n + side - 1) / side, tiles = (m + side - 1) / side * across;
  threads.for_each(tiles, double(m) * double(n + 8) * double(a.columns), [&](Index tile) {
    const Index top = tile / across * side, left = tile % across * side;
    if (product.c.part == (top < left ? Part::lower : Part::upper) && top != left) return;
    product.tile(top, std::min(top + side, m), left, std::min(left + side, n));
  });
}

template <class T>
void blocked::solve(const Matrix<T>& a, const Matrix<T>& b, const Threads& threads) {
  const bool is_part = b.part == Part::upper;
  const Index side = is_part ? tile_for_triangles(a.rows) : widest_tile;
  const Index strips = (b.columns + side - 1) / side;
  threads.for_each(strips, double(a.rows + 32) * double(a.rows * b.columns), [&](Index strip) {
    const Index left = (strips - 1 - strip) * side, width = std::min(side, b.columns - left);
    Matrix<T> corner = a;
    if (is_part) corner.rows = corner.columns = left + width;
    solve_by_halves(corner, b.block(0, left, corner.rows, width));
    if (is_part) clear_upper(b.block(left, left, width, width).transposed());
  });
}

template <class T>
void blocked::cholesky(const Matrix<T>& a, const Threads& threads) {
  const Index half = first_half(a.rows), rest = a.rows - half;
  const Matrix<T> first = a.block(0, 0, half, half), below = a.block(half, 0, rest, half);
  const Matrix<T> second = a.block(half, half, rest, rest);
  TANGENTS_VECTORS::cholesky(first, threads);
  divide(below, first.lower().transposed(), threads);
  TANGENTS_VECTORS::multiply(second.lower(), Mode::add, -1, below, below.transposed(), threads);
  TANGENTS_VECTORS::cholesky(second, threads);
}

// clang-format off
template void blocked::multiply(const Matrix<float>&, Mode, float, const Matrix<float>&, const Matrix<float>&, const Threads&);
template void blocked::multiply(const Matrix<double>&, Mode, double, const Matrix<double>&, const Matrix<double>&, const Threads&);
template void blocked::solve(const Matrix<float>&, const Matrix<float>&, const Threads&);
template void blocked::solve(const Matrix<double>&, const Matrix<double>&, const Threads&);
template void blocked::cholesky(const Matrix<float>&, const Threads&);
template void blocked::cholesky(const Matrix<double>&, const Threads&);
// clang-format on

}  // namespace tangents::TANGENTS_VECTORS
