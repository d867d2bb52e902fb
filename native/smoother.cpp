// The filter and the smoother from square roots. `square_root.py` derives them.
//
// A root has a row for each source of randomness. Each row, and each column of the mean, is held as
// two vectors side by side: its part in the state x, and its part in the last time's whitened z.

#include "series.h"

namespace tangents::TANGENTS_VECTORS {
namespace {

// As `States` in `square_root.py`. Those that nobody reads have no data.
template <class T>
struct States {
  Matrix<T> means, covs, innovations, variances, crossed, signals;
};

template <class T, int D>
class Smoother {
 public:
  // The chain holds roots in place of its covariances.
  Smoother(Worker& worker, const Space<T, D>& space, const Chain<T>& chain, const Matrix<T>& start,
           const States<T>& found, bool smooths)
      : space_(space),
        step_(worker, space, chain),
        found_(found),
        live_(live_columns(start)),
        all_columns_(start.columns),
        count_(Index(live_.size())),
        parts_(smooths ? 2 : 1),
        state_(space.zeros(worker, 2 * (n() + count_))),
        stack_(space.zeros(worker, 2 * (2 * n() + count_))),
        square_(space.zeros(worker, 2 * n())),
        vector_(space.zeros(worker, 2)),
        weights_(worker.array<T>(2 * n())),
        saved_(worker.array<T>(smooths ? chain.seen.rows * saved_rows() * space.width() : 0)) {
    space.read(state_, chain.start, 2);
    for (Index k = 0; k < count_; ++k) {
      space.read(row(state_, n() + k), start.transposed().some_rows(live_[k], 1));
    }
    fill(found.means, T{});
    fill(found.innovations, T{});
    fill(found.variances, T(1));
  }

  // Gives whether every observation's variance stands out from rounding.
  bool forward(const Matrix<T>& drift, const Matrix<T>& data) {
    const Chain<T>& chain = step_.chain;
    bool is_clear = true;
    for (Index t = 0; t < chain.seen.rows; ++t) {
      step_.go_to(t, t == 0);
      for (Index j = 0; j < n(); ++j) {
        T variance = 0;
        for (Index i = 0; i < n(); ++i) variance += row(state_, i)[j] * row(state_, i)[j];
        step_.largest[j] = std::max(step_.largest[j], variance);
      }
      for (Index i = 0; i < chain.seen.columns; ++i) {
        if (chain.seen(t, i)) is_clear &= observe(t, i, data(t, i));
      }
      if (parts_ == 1) {
        write(t, state_);
      } else {
        space_.copy(saved(t), state_, 2 * (n() + count_));
      }
      predict(t, at(drift, t));
      step_.forget();
    }
    return is_clear;
  }

  // `state_` holds the root and the mean of z at each time, given all the data.
  void backward() {
    const Index rows = n() + count_, d = space_.d, length = step_.chain.seen.rows;
    space_.clear(state_, 2 * rows);
    for (Index i = 0; i < n(); ++i) row(state_, i)[i] = 1;
    for (Index t = length - 1; t >= 0; --t) {
      T *both = stack_, *earlier = saved(std::max<Index>(t - 1, 0));
      for (Index part = 0; part < 2; ++part) {
        space_.product(view(both, rows, part), view(state_, rows, 0), view(saved(t), n(), part));
      }
      space_.add(row(both, n()), 1, row(saved(t), n()), 2 * count_);
      write(t, both);
      if (found_.crossed) {
        space_.product(view(square_, n(), 1), view(both, n(), 1), view(earlier, n(), 0));
        space_.product(view(square_, n(), 0), view(both, n(), 0).transposed(),
                       view(square_, n(), 1));
        space_.write(packed(found_.crossed.row(t), d, d), square_, 2);
      }
      if (found_.signals) write_signals(t, both);
      for (Index k = n(); k < rows; ++k) space_.copy(row(state_, k), z_part(row(both, k)), 1);
      for (Index i = 0; i < n(); ++i) {
        space_.copy(row(both, i), z_part(row(both, i)), 1);
        space_.copy(row(both, n() + i), remainder(earlier, i), 1);
      }
      rotate(1);
      space_.copy(state_, both, 2 * n());
    }
  }

 private:
  Index n() const { return space_.size(); }
  T* row(T* rows, Index i) const { return space_.row(rows, 2 * i); }
  T* z_part(T* x_part) const { return space_.row(x_part, 1); }
  Matrix<T> view(T* rows, Index count, Index part) const {
    return space_.view(space_.row(rows, part), count, 2);
  }

  // Each time's filtered state, and then the root of what its z keeps apart from the next one.
  Index saved_rows() const { return 3 * n() + 2 * count_; }
  T* saved(Index t) const { return space_.row(saved_, t * saved_rows()); }
  T* remainder(T* of_time, Index i) const { return space_.row(of_time, 2 * (n() + count_) + i); }

  // Potter's update, which shrinks z along the direction that the row sees.
  bool observe(Index t, Index i, T y) const {
    const T *h = space_.row(step_.readout, i), r = at(step_.chain.variances, t)[i];
    T *seen = weights_, *crossed = vector_, variance = r;
    for (Index j = 0; j < n(); ++j) {
      seen[j] = space_.dot(row(state_, j), h);
      variance += seen[j] * seen[j];
    }
    const T deviation = std::sqrt(variance), shrink = -1 / (deviation + std::sqrt(r));
    combine(crossed, 1 / deviation, seen, state_, n(), parts_);
    for (Index j = 0; j < n(); ++j) space_.add(row(state_, j), seen[j] * shrink, crossed, parts_);
    for (Index k = 0; k < count_; ++k) {
      T* mean = row(state_, n() + k);
      const T innovation = ((k == 0 ? y : 0) - space_.dot(h, mean)) / deviation;
      space_.add(mean, innovation, crossed, parts_);
      if (found_.innovations) found_.innovations(t, i * all_columns_ + live_[k]) = innovation;
    }
    if (found_.variances) found_.variances(t, i) = variance;
    return step_.is_above_rounding(variance, h);
  }

  void predict(Index t, T* drift) const {
    const Index rows = n() + count_;
    space_.clear(stack_, 2 * (rows + n()));
    space_.product(view(stack_, rows, 0), view(state_, rows, 0),
                   space_.view(step_.transposed, n()));
    space_.copy(row(state_, n()), row(stack_, n()), 2 * count_);
    for (Index j = 0; j < space_.d; ++j) row(state_, n())[j] += drift[j];
    for (Index i = 0; i < n(); ++i) {
      z_part(row(stack_, i))[i] = 1;
      space_.copy(row(stack_, n() + i), space_.row(step_.noise, i), 1);
    }
    rotate(parts_);
    space_.copy(state_, stack_, 2 * n());
    for (Index i = 0; i < n() && parts_ == 2; ++i) {
      space_.copy(remainder(saved(t), i), z_part(row(stack_, n() + i)), 1);
    }
  }

  void combine(T* found, T scale, T* weights, T* rows, Index count, Index parts) const {
    for (Index part = 0; part < parts; ++part) {
      space_.product(view(found, 1, part), Mode::replace, scale, packed(weights, 1, count),
                     view(rows, count, part));
    }
  }

  // Householder's reflections of the 2n rows of `stack_`, until their first part is a triangle.
  void rotate(Index parts) const {
    for (Index j = 0; j < n(); ++j) {
      const Index count = 2 * n() - j;
      T *rows = row(stack_, j), *v = weights_, largest = 0, squares = 0;
      for (Index i = 0; i < count; ++i) largest = std::max(largest, std::abs(row(rows, i)[j]));
      if (largest == 0) continue;
      // The root of a state that is nearly known has entries whose squares would underflow.
      const T scale = scale_of_deviation(largest);
      for (Index i = 0; i < count; ++i) {
        v[i] = row(rows, i)[j] * scale;
        squares += v[i] * v[i];
      }
      const T norm = std::sqrt(squares), size = norm * (norm + std::abs(v[0]));
      v[0] += v[0] < 0 ? -norm : norm;
      combine(vector_, -1 / size, v, rows, count, parts);
      for (Index i = 0; i < count; ++i) space_.add(row(rows, i), v[i], vector_, parts);
    }
  }

  void write(Index t, T* rows) const {
    const Index d = space_.d;
    for (Index k = 0; k < count_ && found_.means; ++k) {
      const Matrix<T> means = packed(found_.means.row(t), d, all_columns_).transposed();
      space_.write(means.some_rows(live_[k], 1), row(rows, n() + k));
    }
    if (!found_.covs) return;
    space_.product(view(square_, n(), 0), view(rows, n(), 0).transposed(), view(rows, n(), 0));
    space_.write(packed(found_.covs.row(t), d, d), square_, 2);
  }

  void write_signals(Index t, T* root) {
    step_.go_to(t, false, false);
    for (Index i = 0; i < found_.signals.columns; ++i) {
      T sum = 0;
      for (Index j = 0; j < n(); ++j) {
        const T seen = space_.dot(row(root, j), space_.row(step_.readout, i));
        sum += seen * seen;
      }
      found_.signals(t, i) = sum;
    }
  }

  const Space<T, D> space_;
  Step<T, D> step_;
  const States<T> found_;
  const std::vector<Index> live_;
  const Index all_columns_, count_;
  const Index parts_;  // A filter has no use for z.
  T *state_, *stack_, *square_, *vector_, *weights_, *saved_;
};

template <class T>
void series_states(Call& call) {
  const Chains<T> chains(call);
  const auto start_roots = operand<T>(call, "dd"), noise_roots = operand<T>(call, "Qdd");
  const auto starts = operand<T>(call, "dk"), drifts = operand<T>(call, "Dd");
  const auto data = operand<T>(call, "tm");
  require(call.size('k') > 0, "the start lacks a mean");
  require_steps(call, 'D');
  const auto are_clear = result<bool>(call, "");
  std::vector<Batch<T>> results;
  for (const char* axes : {"tdk", "tdd", "tmk", "tm", "tdd", "tm"}) {
    results.push_back(result<T>(call, axes));
  }
  const bool smooths = call.flag("smooths");
  for_items(call.threads(), call.members(), chains.work, [&](Worker& worker, Index i) {
    in_space<T>(call.size('d'), [&](const auto& space) {
      Chain<T> chain = chains[i];
      chain.start = start_roots[i];
      chain.noise = noise_roots[i];
      const auto out = [&](Index array) { return results[array][i]; };
      const States<T> found{out(0), out(1), out(2), out(3), out(4), out(5)};
      Smoother smoother(worker, space, chain, starts[i], found, smooths);
      fill(are_clear[i], smoother.forward(drifts[i], data[i]));
      if (smooths) smoother.backward();
    });
  });
}

}  // namespace

bool run_smoother(std::string_view name, Call& call) {
  return run_among(name, call, {TANGENTS_KERNEL(series_states)});
}

}  // namespace tangents::TANGENTS_VECTORS
