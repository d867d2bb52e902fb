// The factorisation of a Toeplitz matrix. `toeplitz/kernels/schur.py` gives the method.

#include "kernel.h"

namespace tangents::TANGENTS_VECTORS {
namespace {

// A hyperbolic rotation. The second row is found from the new first one, which is the stable way.
void rotate(double* first, double* second, Index count, double reflection) {
  const double shrink = std::sqrt((1 - reflection) * (1 + reflection)), grow = 1 / shrink;
  for (Index j = 0; j < count; ++j) {
    first[j] = (first[j] - reflection * second[j]) * grow;
    second[j] = shrink * second[j] - reflection * first[j];
  }
}

// Each step moves one row of each pair along by one place. Here the pointers move instead.
template <class T>
void toeplitz_predictor(Call& call) {
  const auto columns = operand<T>(call, "n");
  const auto predictors = result<T>(call, "n"), all_pivots = result<T>(call, "n");
  const Index n = call.size('n');
  const auto member = [&](Worker& worker, const Matrix<T>& column, const Matrix<T>& predictor,
                          const Matrix<T>& pivots) {
    if (n == 0) return;
    double *factor = worker.array<double>(n), *rest = worker.array<double>(n);
    double *forward = worker.zeros<double>(n), *backward = worker.zeros<double>(n);
    const double scale = 1 / std::sqrt(double(column[0]));
    for (Index j = 0; j < n; ++j) factor[j] = rest[j] = scale * column[j];
    forward[0] = backward[n - 1] = scale;
    for (Index k = 0; k < n; ++k) {
      if (k > 0) {
        const double reflection = rest[k] / factor[0];
        rotate(factor, rest + k, n - k, reflection);
        rotate(backward + (n - 1 - k), forward, k + 1, reflection);
      }
      if (pivots) pivots[k] = T(factor[0]);
    }
    if (predictor) assign(predictor, [&](Index, Index j) { return forward[j]; });
  };
  for_members(call, 6 * double(n) * double(n + 20), member, columns, predictors, all_pivots);
}

}  // namespace

bool run_toeplitz(std::string_view name, Call& call) {
  return run_among(name, call, {TANGENTS_KERNEL(toeplitz_predictor)});
}

}  // namespace tangents::TANGENTS_VECTORS
