// The plain recurrences that a series' other results and its higher derivatives are made of.

#include "series.h"

namespace tangents::TANGENTS_VECTORS {
namespace {

// x₀ = b₀ and xₜ₊₁ = Gₜ xₜ + bₜ₊₁, or the same from the end. A congruence has Gₜ xₜ Gₜᵀ instead.
template <class T>
void series_linear(Call& call) {
  const auto all_maps = operand<T>(call, "Gdd"), all_forcing = operand<T>(call, "tdk");
  const auto all_states = result<T>(call, "tdk");
  const Index length = call.size('t'), d = call.size('d'), k = call.size('k');
  const bool is_reverse = call.flag("reverse"), is_congruence = call.flag("congruence");
  require(call.size('G') > 0 || length < 2, "a step is missing");
  require(!is_congruence || k == d, "a congruence needs square states");
  const auto member = [&](Worker& worker, const Matrix<T>& maps, const Matrix<T>& forcing,
                          const Matrix<T>& states) {
    const Matrix<T> half = worker.matrix<T>(d, k);
    std::copy_n(forcing.data, states.rows * states.columns, states.data);
    for (Index step = 1; step < states.rows; ++step) {
      const Index t = is_reverse ? length - 1 - step : step, last = is_reverse ? t + 1 : t - 1;
      const Matrix<T> map = packed(at(maps, std::min(t, last)), d, d);
      const Matrix<T> before = packed(states.row(last), d, k), after = packed(states.row(t), d, k);
      if (is_congruence) {
        multiply(half, map, before);
        multiply(after, Mode::add, 1, half, map.transposed());
      } else {
        multiply(after, Mode::add, 1, map, before);
      }
    }
  };
  const double work = double(length) * double(4 * d * d * k + 400);
  for_members(call, work, member, all_maps, all_forcing, all_states);
}

// The largest of the `values` so far, where each step keeps its `shares` of the earlier ones.
template <class T>
void series_largest(Call& call) {
  const auto all_shares = operand<T>(call, "td"), all_values = operand<T>(call, "td");
  const auto results = result<T>(call, "td");
  const auto member = [](Worker&, const Matrix<T>& shares, const Matrix<T>& values,
                         const Matrix<T>& found) {
    assign(found, [&](Index t, Index j) {
      return t == 0 ? values(t, j) : std::max(values(t, j), found(t - 1, j) * shares(t, j));
    });
  };
  const double work = 50 * double(call.size('t') * call.size('d'));
  for_members(call, work, member, all_shares, all_values, results);
}

// `_portable_sharpness` in `start.py`, from a sample of the model's steps.
template <class T>
void series_sharpness(Call& call) {
  const auto transitions = operand<T>(call, "Fdd"), noises = operand<T>(call, "Qdd");
  const auto readouts = operand<T>(call, "Hmd"), all_variances = operand<T>(call, "Rm");
  const auto masks = operand<bool>(call, "tm");
  const auto results = result<T>(call, "d");
  for (const char axis : {'H', 'R'}) require_steps(call, axis);
  const Index d = call.size('d'), m = call.size('m'), length = call.size('t');
  const auto member = [&](Worker& worker, const Matrix<T>& transition, const Matrix<T>& noise,
                          const Matrix<T>& readout, const Matrix<T>& variance,
                          const Matrix<bool>& seen, const Matrix<T>& best) {
    // For each row, over the times at which it is seen: the sums of h², of r and of 1.
    const Matrix<double> sums = packed(worker.zeros<double>(m * (d + 2)), m, d + 2);
    for (Index t = 0; t < length; ++t) {
      for (Index i = 0; i < m; ++i) {
        if (!seen(t, i)) continue;
        const T* h = at(readout, t) + i * d;
        for (Index j = 0; j < d; ++j) sums.row(i)[j] += h[j] * h[j];
        sums(i, d) += at(variance, t)[i];
        sums(i, d + 1) += 1;
      }
    }
    const Index count = transition.rows;
    const Matrix<T> powers = worker.copy(transition), half = worker.matrix<T>(d, d);
    const Matrix<T> gathered = packed(worker.zeros<T>(count * d * d), count, d * d);
    const Matrix<T> piled = worker.matrix<T>(count, d * d);
    const auto mean = [](const Matrix<T>& steps, Index entry) {
      T sum = 0;
      for (Index s = 0; s < steps.rows; ++s) sum += steps(s, entry);
      return sum / T(steps.rows);
    };
    assign(piled, [&](Index, Index entry) { return mean(noise, entry); });
    fill(best, T{});
    T *weights = worker.array<T>(d), *last = worker.zeros<T>(d);
    for (Index span = 1; span < std::max<Index>(length, 2); span *= 2, std::swap(weights, last)) {
      std::fill_n(weights, d, T{});
      for (Index i = 0; i < m; ++i) {
        double spread = sums(i, d);
        for (Index j = 0; j < d; ++j) spread += sums(i, j) * mean(piled, j * (d + 1));
        const double share = sums(i, d + 1) / double(length);
        for (Index j = 0; j < d && spread > 0; ++j) weights[j] += T(share * sums(i, j) / spread);
      }
      T kept = 0;
      for (Index j = 0; j < d; ++j)
        kept = last[j] > 0 ? std::max(kept, weights[j] / last[j]) : kept;
      for (Index s = 0; s < count; ++s) {
        const auto own = [&](const Matrix<T>& steps) { return packed(steps.row(s), d, d); };
        const Matrix<T> power = own(powers), information = own(gathered);
        assign(information, [&](Index i, Index j) {
          return kept * information(i, j) + (i == j && !(last[j] > 0) ? weights[j] : 0);
        });
        multiply(half, power.transposed(), information);
        multiply(information, Mode::add, 1, half, power);
        multiply(half, power, own(piled));
        multiply(own(piled), Mode::add, 1, half, power.transposed());
        multiply(half, power, power);
        assign(power, half);
      }
      assign(best, [&](Index, Index j) {
        const T found = mean(gathered, j * (d + 1));
        return found < std::pow(Limits<T>::max(), T(0.9)) ? std::max(best[j], found) : best[j];
      });
    }
    assign(best, [&](Index, Index j) { return std::sqrt(best[j]); });
  };
  const double work = 10 * double(length * m * d + 100 * d * d * d);
  for_members(call, work, member, transitions, noises, readouts, all_variances, masks, results);
}

// `_with_rows` in `regression.py`, for one row, which it overwrites. The floors may be null.
template <class T>
T rotate_in(const Matrix<T>& triangle, T* row, const T* plain_floors, T* errors) {
  const Index k = triangle.rows;
  T change = 0;
  for (Index j = 0; j < k; ++j) {
    T* old = triangle.row(j);
    const T a = old[j + 1];
    const bool is_rounding =
        errors && a == 0 && std::abs(row[j + 1]) <= std::min(plain_floors[j], errors[j]);
    const T b = is_rounding ? 0 : row[j + 1];
    T pivot = a == 0 ? 1 : a;
    if (b != 0) {
      pivot = std::hypot(a, b);
      const T cosine = a / pivot, sine = b / pivot;
      for (Index c = 0; c <= k; ++c) {
        const T kept = old[c];
        old[c] = cosine * kept + sine * row[c];
        row[c] = cosine * row[c] - sine * kept;
      }
      change -= std::log(pivot / (a == 0 ? 1 : a));
    }
    row[j + 1] = 0;
    if (!errors) continue;
    const T own = errors[j];
    for (Index c = 0; c < k; ++c) errors[c] += std::abs(old[c + 1] / pivot) * own;
  }
  return change - row[0] * row[0] / 2;
}

// The triangle of the least squares problem up to each time, and the changes in the log of its
// integral. A direction that only rounding has fixed so far is shown as a row of zeros.
template <class T>
void series_triangles(Call& call) {
  const auto firsts = operand<T>(call, "zk"), all_rows = operand<T>(call, "tmk");
  const auto all_errors = operand<T>(call, "tz");
  const auto all_triangles = result<T>(call, "tzk"), all_changes = result<T>(call, "t");
  const Index z = call.size('z'), k = call.size('k'), m = call.size('m'), length = call.size('t');
  require(k == z + 1, "a row has the innovation, and an entry for each unknown");
  const auto member = [&](Worker& worker, const Matrix<T>& first, const Matrix<T>& rows,
                          const Matrix<T>& errors, const Matrix<T>& triangles,
                          const Matrix<T>& changes) {
    const Matrix<T> triangle = worker.copy(first);
    T *row = worker.array<T>(k), *floors = worker.array<T>(z), *own_errors = worker.array<T>(z);
    for (Index t = 0; t < length; ++t) {
      T change = 0;
      for (Index i = 0; i < m; ++i) {
        std::copy_n(rows.row(t) + i * k, k, row);
        change += rotate_in<T>(triangle, row, nullptr, nullptr);
      }
      if (changes) changes[t] = change;
      if (!triangles) continue;
      bool is_in_doubt = false;
      for (Index j = 0; j < z; ++j) {
        T squares = 0;
        for (Index i = 0; i <= j && first(j, j + 1) == 0; ++i) {
          squares += triangle(i, j + 1) * triangle(i, j + 1);
        }
        floors[j] = std::sqrt(least_nonzero_eigenvalue<T> * squares);
        is_in_doubt |= std::abs(triangle(j, j + 1)) <= floors[j];
      }
      const Matrix<T> shown = packed(triangles.row(t), z, k);
      assign(shown, [&](Index i, Index j) { return is_in_doubt ? 0 : triangle(i, j); });
      for (Index i = 0; i < z && is_in_doubt; ++i) {
        std::copy_n(triangle.row(i), k, row);
        std::copy_n(errors.row(t), z, own_errors);
        rotate_in(shown, row, floors, own_errors);
      }
    }
  };
  const double work = double(length * (m + 1)) * double(k * (k + 300));
  for_members(call, work, member, firsts, all_rows, all_errors, all_triangles, all_changes);
}

}  // namespace

bool run_recurrences(std::string_view name, Call& call) {
  return run_among(name, call,
                   {TANGENTS_KERNEL(series_linear), TANGENTS_KERNEL(series_largest),
                    TANGENTS_KERNEL(series_sharpness), TANGENTS_KERNEL(series_triangles)});
}

}  // namespace tangents::TANGENTS_VECTORS
