// The kernels of a low rank plus a diagonal. `woodbury.py` and `row_gradients.py` explain them.

#include <numeric>

#include "algebra.h"
#include "kernel.h"

namespace tangents::TANGENTS_VECTORS {
namespace {

// The places of the k smallest scores, in increasing order. NaN counts as the largest.
template <class T>
void places_of_smallest(Call& call) {
  const auto all_scores = operand<T>(call, "n");
  const auto all_places = result<std::int32_t>(call, "k");
  const Index n = call.size('n'), k = call.size('k');
  require(0 <= k && k <= n && n <= INT32_MAX, "there are too few scores, or too many");
  const auto member = [&](Worker& worker, const Matrix<T>& scores,
                          const Matrix<std::int32_t>& places) {
    const auto key = [&](Index i) { return std::pair(std::fmin(scores[i], Limits<T>::max()), i); };
    auto* order = worker.array<std::int32_t>(n);
    std::iota(order, order + n, 0);
    std::partial_sort(order, order + k, order + n,
                      [&](Index i, Index j) { return key(i) < key(j); });
    std::copy_n(order, k, places.data);
  };
  for_members(call, 100 * double(n), member, all_scores, all_places);
}

// A factorisation, in the rows from `top` on.
template <class T>
struct Rows {
  const bool* kept;
  const T* weights;
  Matrix<T> basis;
  Matrix<std::int32_t> aside;
  Index top;

  // Sets the rows that are set aside, from one row of `given` for each.
  void complete(const Matrix<T>& found, const T* given) const {
    for (Index a = 0; a < aside.columns; ++a) {
      const Index i = aside[a] - top;
      if (0 <= i && i < found.rows)
        std::copy_n(given + a * found.columns, found.columns, found.row(i));
    }
  }
};

template <class T>
class Splits {
 public:
  explicit Splits(Call& call)
      : kept_(operand<bool>(call, "n")),
        weights_(operand<T>(call, "n")),
        basis_(operand<T>(call, "nk")),
        aside_(operand<std::int32_t>(call, "a")) {}

  Rows<T> rows(Index member, Index top, Index count) const {
    return {&kept_[member][top], &weights_[member][top], basis_[member].some_rows(top, count),
            aside_[member], top};
  }

 private:
  Batch<bool> kept_;
  Batch<T> weights_, basis_;
  Batch<std::int32_t> aside_;
};

template <class T>
void low_rank_rows(Call& call) {
  const auto us = operand<T>(call, "nk"), vs = operand<T>(call, "nk"), es = operand<T>(call, "n");
  const Splits<T> ps(call), qs(call);
  const auto squares = operand<T>(call, "7kk"), aside_rows = operand<T>(call, "4ak");
  const auto aside_entries = operand<T>(call, "3a");
  const auto in_us = result<T>(call, "nk"), in_ps = result<T>(call, "n");
  const auto in_vs = result<T>(call, "nk"), in_qs = result<T>(call, "n");
  const auto traces = result<T>(call, ""), corrections = result<T>(call, "");
  constexpr Index chunk = 128;
  const Index n = call.size('n'), k = call.size('k'), chunks = (n + chunk - 1) / chunk;
  std::vector<std::array<double, 2>> sums(call.members() * chunks);

  const auto some_rows = [&](Worker& worker, Index item) {
    const Index member = item / chunks, top = item % chunks * chunk,
                count = std::min(chunk, n - top);
    const Rows<T> p = ps.rows(member, top, count), q = qs.rows(member, top, count);
    const Matrix<T> u = us[member].some_rows(top, count), v = vs[member].some_rows(top, count);
    const T* e = &es[member][top];
    const auto square = [&](Index which) { return packed(squares[member].row(which), k, k); };
    // One of the four tall arrays: `first(i, j)`, and `sign` times a product with the basis.
    const auto tall = [&](Index which, const Rows<T>& side, double sign, const auto& first) {
      const Matrix<T> found = worker.matrix<T>(count, k);
      assign(found, first);
      multiply(found, Mode::add, sign, side.basis, square(which));
      side.complete(found, aside_rows[member].row(which));
      return found;
    };
    const auto vector = [&](Index which, const Rows<T>& side, const auto& in_kept) {
      const Matrix<T> found = worker.matrix<T>(count, 1);
      assign(found, [&](Index i, Index) { return in_kept(i); });
      side.complete(found, aside_entries[member].row(which));
      return found;
    };
    const auto zero = [](Index, Index) { return 0; };
    const Matrix<T> p_gain = tall(0, p, 1, zero), q_gain = tall(1, q, 1, zero);
    const Matrix<T> solved = tall(
        2, q, -1, [&](Index i, Index j) { return q.weights[i] * (u.row(i)[j] - v.row(i)[j]); });
    const Matrix<T> solved_u = worker.matrix<T>(count, k);
    assign(solved_u, [&](Index i, Index j) { return solved.row(i)[j] + q_gain.row(i)[j]; });
    const auto product = [&](const Matrix<T>& a, const Matrix<T>& b, Index i) {
      return dot(a.row(i), b.row(i), k);
    };
    const auto of_p = vector(0, p, [&](Index i) { return -p.weights[i] * product(u, p_gain, i); });
    const auto of_q = vector(1, q, [&](Index i) { return -q.weights[i] * product(v, q_gain, i); });
    for (Index i = 0; i < count; ++i) {
      sums[item][0] += q.kept[i] ? product(solved, solved, i) : 0;
      sums[item][1] += e[i] * of_q[i];
    }

    if (in_us.data) {
      assign(in_us[member].some_rows(top, count), [&](Index i, Index j) {
        return q.weights[i] * solved_u.row(i)[j] - p.weights[i] * p_gain.row(i)[j];
      });
    }
    for (Index i = 0; i < count && in_ps.data; ++i) {
      const T a = p.weights[i] * p.weights[i], b = q.weights[i] * q.weights[i];
      const T leading =
          p.kept[i] && q.kept[i] ? e[i] * a : (q.kept[i] ? b : 0) - (p.kept[i] ? a : 0);
      in_ps[member][top + i] = (leading + of_q[i] * b - of_p[i] * a) / 2;
    }
    if (in_vs.data) {
      const auto found = tall(3, q, -1, [&](Index i, Index j) { return e[i] * q_gain.row(i)[j]; });
      multiply(found, Mode::add, 1, solved, square(4));
      multiply(found, Mode::add, 1, solved_u, square(5));
      assign(in_vs[member].some_rows(top, count),
             [&](Index i, Index j) { return -q.weights[i] * found.row(i)[j]; });
    }
    if (!in_qs.data) return;
    const Matrix<T> thin = worker.matrix<T>(count, k);
    multiply(thin, q.basis, square(6));
    const auto found =
        vector(2, q, [&](Index i) { return e[i] * (1 + 2 * of_q[i]) + product(thin, q.basis, i); });
    for (Index i = 0; i < count; ++i) {
      const T sum = found[i] + product(solved, q_gain, i) + product(solved, solved_u, i);
      in_qs[member][top + i] = -sum * (q.weights[i] * q.weights[i]) / 2;
    }
  };
  const double work = double(std::min(chunk, n) + 10) * double(14 * k * k + 500);
  for_items(call.threads(), call.members() * chunks, work, some_rows);
  for (Index member = 0; member < call.members(); ++member) {
    std::array<double, 2> totals{};
    for (Index item = member * chunks; item < (member + 1) * chunks; ++item) {
      totals = {totals[0] + sums[item][0], totals[1] + sums[item][1]};
    }
    fill(traces[member], T(totals[0]));
    fill(corrections[member], T(totals[1]));
  }
}

}  // namespace

bool run_low_rank(std::string_view name, Call& call) {
  return run_among(name, call,
                   {TANGENTS_KERNEL(places_of_smallest), TANGENTS_KERNEL(low_rank_rows)});
}

}  // namespace tangents::TANGENTS_VECTORS
