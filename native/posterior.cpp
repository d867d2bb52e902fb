// A Markov chain given one observation of each state. `posterior_chain.py` derives its covariance
// and `posterior_mean.py` its mean, and their letters are used here.

#include "algebra.h"
#include "kernel.h"

namespace tangents::TANGENTS_VECTORS {
namespace {

// Replaces the columns of `system` after the first d by (I + P W)⁻¹ times them, as `solve_shifted`
// in `recurrences.py` does.
template <class T>
void solve_shifted(const Matrix<T>& system, const Matrix<T>& p, const Matrix<T>& w, T* weights) {
  const Index d = p.rows, columns = system.columns;
  multiply(system.block(0, 0, d, d), p, w);
  for (Index i = 0; i < d; ++i) {
    system(i, i) += 1;
    weights[i] = std::sqrt(std::max(std::abs(w(i, i)), Limits<T>::min()));
  }
  for (Index j = 0; j < d; ++j) {
    Index best = j;
    for (Index i = j + 1; i < d; ++i) {
      if (std::abs(system(i, j)) * weights[i] > std::abs(system(best, j)) * weights[best]) best = i;
    }
    T* chosen = system.row(j);
    if (best != j) std::swap_ranges(chosen, chosen + columns, system.row(best));
    std::swap(weights[j], weights[best]);
    for (Index c = j + 1; c < columns; ++c) chosen[c] /= chosen[j];
    for (Index i = 0; i < d; ++i) {
      const T share = system(i, j);
      for (Index c = j + 1; c < columns && i != j; ++c) system.row(i)[c] -= share * chosen[c];
    }
  }
}

// y = F x Fᵀ, made symmetric. It overwrites `half`.
template <class T>
void move(const Matrix<T>& y, const Matrix<T>& f, const Matrix<T>& x, const Matrix<T>& half) {
  multiply(half, f, x);
  multiply(y, half, f.transposed());
  for_lower(y.rows, [&](Index i, Index j) { y(i, j) = y(j, i) = y(i, j) / 2 + y(j, i) / 2; });
}

template <class T>
void series_posterior(Call& call) {
  const auto fs = operand<T>(call, "tdd"), qs = operand<T>(call, "tdd");
  const auto cs = operand<T>(call, "tdd"), hs = operand<T>(call, "td"), ws = operand<T>(call, "t");
  const auto mfs = result<T>(call, "tdd"), mqs = result<T>(call, "tdd");
  const auto all_logdets = result<T>(call, "t"), ms = result<T>(call, "tdd");
  const auto jms = result<T>(call, "tdd"), all_doubts = result<T>(call, "t");
  const Index length = call.size('t');
  using M = const Matrix<T>&;
  const auto member = [&](Worker& worker, M f, M q, M c, M h, M w, M mf, M mq, M logdets, M m, M jm,
                          M doubts) {
    with_size(call.size('d'), [&](Index d) {
      const auto square = [&] { return packed(worker.zeros<T>(d * d), d, d); };
      const Matrix<T> j = square(), half = square(), factor = square(), noise = square();
      const Matrix<T> system = packed(worker.array<T>(3 * d * d), d, 3 * d);
      const Matrix<T> first = system.block(0, d, d, d), second = system.block(0, 2 * d, d, d);
      T* weights = worker.array<T>(d);
      for (Index t = length - 1; t >= 0; --t) {
        const auto now = [&](M steps) { return packed(steps.row(t), d, d); };
        const auto keep = [&](M steps, M found) {
          if (steps) assign(now(steps), found);
        };
        assign(j, [&](Index a, Index b) { return j(a, b) + w[t] * h(t, a) * h(t, b); });
        assign(first, now(f));
        assign(second, [](Index a, Index b) { return a == b; });
        solve_shifted(system, now(q), j, weights);
        keep(mf, first);
        keep(m, second);

        move(factor, now(c).transposed(), j, half);
        for (Index a = 0; a < d; ++a) factor(a, a) += 1;
        cholesky(factor);
        const T valid = one_or_nan<T>(has_pivots(factor));
        assign(half, [&](Index a, Index b) { return valid * now(c)(b, a); });
        solve(factor.lower(), half);
        multiply(noise, half.transposed(), half);
        keep(mq, noise);
        T logs = 0, doubt = 0;
        for (Index a = 0; a < d && logdets; ++a) logs += std::log(factor(a, a));
        for (Index a = 0; a < d * d; ++a) doubt += std::abs(noise[a] * j[a]);
        if (logdets) logdets[t] = -2 * valid * logs;
        if (doubts) doubts[t] = doubt;

        assign(first, j);
        solve_shifted(system.block(0, 0, d, 2 * d), j, now(q), weights);
        keep(jm, first);
        move(j, now(f).transposed(), first, half);
      }
    });
  };
  const auto d = double(call.size('d'));
  for_members(call, double(length) * (30 * d * d * d + 2000), member, fs, qs, cs, hs, ws, mfs, mqs,
              all_logdets, ms, jms, all_doubts);
}

template <class T>
void series_means(Call& call) {
  const auto fs = operand<T>(call, "Gdd"), qs = operand<T>(call, "tdd");
  const auto hs = operand<T>(call, "td"), all_variances = operand<T>(call, "t");
  const auto all_sides = operand<T>(call, "twk"), solutions = result<T>(call, "twk");
  const Index length = call.size('t'), k = call.size('k');
  require(call.size('G') == length - 1, "there is a state before each step, and one after");
  require(call.size('w') == 2 * call.size('d') + 1, "a side has two states and an observation");
  using M = const Matrix<T>&;
  const auto member = [&](Worker& worker, M f, M q, M h, M variances, M sides, M found) {
    if (!found) return;
    with_size(call.size('d'), [&](Index d) {
      // For each time: P, then the gain.
      const Matrix<T> saved = packed(worker.array<T>(length * d * (d + 1)), length, d * (d + 1));
      const auto square = [&] { return packed(worker.zeros<T>(d * d), d, d); };
      const Matrix<T> moved = square(), filtered = square(), half = square();
      T *crossed = worker.array<T>(d), *mean = worker.array<T>(d);
      const auto of = [&](M steps, Index t) { return packed(steps.row(t), d, d); };
      // Each column is taken alone. The solution first holds the predicted mean, and e / s.
      for (Index t = 0; t < length; ++t) {
        const Matrix<T> p = of(saved, t);
        T* gain = saved.row(t) + d * d;
        assign(p, [&](Index i, Index j) { return moved(i, j) + of(q, t)(i, j); });
        for (Index i = 0; i < d; ++i) crossed[i] = dot(p.row(i), h.row(t), d);
        T variance = dot(crossed, h.row(t), d) + variances[t];
        variance *= one_or_nan<T>(variance > 0);
        for (Index i = 0; i < d; ++i) gain[i] = crossed[i] / variance;
        assign(filtered, [&](Index i, Index j) { return p(i, j) - gain[i] * crossed[j]; });
        if (t + 1 < length) move(moved, of(f, t), filtered, half);
        for (Index c = 0; c < k; ++c) {
          const T* side = sides.row(t) + c;
          T *own = found.row(t) + c, surprise = side[2 * d * k];
          for (Index i = 0; i < d; ++i) {
            own[i * k] = side[(d + i) * k] + (t > 0 ? own[i * k] : 0);
            surprise -= h(t, i) * own[i * k];
          }
          own[2 * d * k] = surprise / variance;
          for (Index i = 0; i < d; ++i) {
            mean[i] = own[i * k] + gain[i] * surprise;
            for (Index j = 0; j < d; ++j) mean[i] += filtered(i, j) * side[j * k];
          }
          for (Index i = 0; i < d && t + 1 < length; ++i) {
            found.row(t + 1)[i * k + c] = dot(of(f, t).row(i), mean, d);
          }
        }
      }
      T* pull = mean;
      for (Index t = length - 1; t >= 0; --t) {
        const T* gain = saved.row(t) + d * d;
        for (Index c = 0; c < k; ++c) {
          T* own = found.row(t) + c;
          for (Index i = 0; i < d; ++i) {
            pull[i] = sides.row(t)[i * k + c];
            for (Index j = 0; j < d && t + 1 < length; ++j) {
              pull[i] += of(f, t)(j, i) * found.row(t + 1)[(d + j) * k + c];
            }
          }
          const T beta = own[2 * d * k] = dot(gain, pull, d) - own[2 * d * k];
          for (Index i = 0; i < d; ++i) own[(d + i) * k] = pull[i] -= h(t, i) * beta;
          for (Index i = 0; i < d; ++i) own[i * k] += dot(of(saved, t).row(i), pull, d);
        }
      }
    });
  };
  const auto d = double(call.size('d'));
  for_members(call, double(length) * (4 * d * d * (d + 2 * double(k)) + 500), member, fs, qs, hs,
              all_variances, all_sides, solutions);
}

}  // namespace

bool run_posterior(std::string_view name, Call& call) {
  return run_among(name, call, {TANGENTS_KERNEL(series_posterior), TANGENTS_KERNEL(series_means)});
}

}  // namespace tangents::TANGENTS_VECTORS
