// The Kalman filter in covariance form: the log-likelihood of a series, and its gradient.
//
// Observations are taken one at a time. For one of them, with c = P h, variance s = h · c + r, gain
// g = c / s and innovation v = y − hᵀ A, the step is
//
//     A ← A + g v        P ← P − g cᵀ
//
// where A holds the columns of the mean. Both changes can be undone by adding, so the reverse pass
// needs only the filtered state of each time. A bar marks a cotangent.

#include "series.h"

namespace tangents::TANGENTS_VECTORS {
namespace {

// The rows of `state` are those of P, and then the columns of A.
template <class T, int D>
struct Filter : Step<T, D> {
  using Step<T, D>::space;
  Index columns;
  T *state, *spare, *crossed;

  Filter(Worker& worker, const Space<T, D>& of_state, const Chain<T>& model, Index count)
      : Step<T, D>(worker, of_state, model),
        columns(count),
        state(space.zeros(worker, height())),
        spare(space.zeros(worker, height())),
        crossed(space.zeros(worker, 1)) {
    space.read(state, model.start);
  }

  Index height() const { return space.size() + columns; }
  T* mean(T* rows, Index k) const { return space.row(rows, space.size() + k); }

  // Gives s, and leaves g in `gain`.
  T observe(T* h, T r, T* gain) const {
    space.combine(crossed, h, state);
    const T variance = space.dot(crossed, h) + r;
    for (Index j = 0; j < space.width(); ++j) gain[j] = crossed[j] / variance;
    space.add_outer(state, -1, gain, crossed);
    return variance;
  }

  // What rounding leaves asymmetric is moved by F alone, and would grow if F is unstable.
  void predict() const {
    const Index n = space.size();
    space.product(space.view(spare, height()), space.view(state, height()),
                  space.view(this->transposed, n));
    space.product(space.view(state, n), space.view(this->transition, n), space.view(spare, n));
    space.mirror(state);
    space.add(state, 1, this->noise, n);
    space.copy(mean(state, 0), mean(spare, 0), columns);
  }
};

// Σ log x, which takes one logarithm for many terms.
class SumOfLogs {
 public:
  void add(double x) {
    const double next = product_ * x;
    if (1e-150 < next && next < 1e150) {
      product_ = next;
    } else {
      sum_ += std::log(std::exchange(product_, 1)) + std::log(std::abs(x));
    }
  }
  double value() const { return sum_ + std::log(product_); }

 private:
  double product_ = 1, sum_ = 0;
};

// The gradient in one array of the model. A step adds its term to `rows`, and then calls `finish`.
// That of a constant is summed a few steps at a time, so that rounding does not pile up.
template <class T>
class Gradient {
 public:
  Gradient(Worker& worker, const Matrix<T>& found, Index height, Index columns, Index width)
      : rows(worker.zeros<T>(std::max<Index>(height, 4) * width)),
        found_(found),
        terms_{rows, height, columns, width},
        sums_(packed(worker.zeros<double>(height * columns), height, columns)) {}

  void finish(Index t) const {
    if (found_.rows == 1 && t % 64 == 0) {
      assign(packed(found_.data, terms_.rows, terms_.columns),
             [&](Index i, Index j) { return sums_(i, j) += terms_(i, j); });
    } else if (found_.rows > std::max<Index>(t, 1)) {
      assign(packed(found_.row(t), terms_.rows, terms_.columns), terms_);
    } else {
      return;
    }
    std::fill_n(rows, terms_.rows * terms_.down, T{});
  }
  explicit operator bool() const { return bool(found_); }

  T* const rows;

 private:
  Matrix<T> found_, terms_;
  Matrix<double> sums_;
};

// The means and data of one model, as `Series` in `kalman.py` holds them.
template <class T>
struct Series {
  Matrix<T> start, drift, data;
};

template <class T, int D>
class Likelihood {
 public:
  Likelihood(Worker& worker, const Space<T, D>& space, const Chain<T>& chain,
             const Series<T>& series, bool keeps_gains, bool keeps_states)
      : worker_(worker),
        space_(space),
        chain_(chain),
        series_(series),
        live_(live_columns(series.start)),
        filter_(worker, space, chain, Index(live_.size())),
        length_(chain.seen.rows),
        m_(chain.seen.columns),
        keeps_gains_(keeps_gains),
        whitened_(worker.matrix<T>(length_ * m_, filter_.columns)),
        scales_(worker.array<T>(length_ * m_)),
        gains_(worker.array<T>((keeps_gains ? length_ * m_ : 1) * space.width())),
        rounding_(worker.zeros<double>(filter_.columns)) {
    if (keeps_states) states_ = worker.array<T>(length_ * filter_.height() * space.width());
  }

  void forward() {
    const Index d = space_.d, count = filter_.columns;
    for (Index k = 0; k < count; ++k) {
      space_.read(mean(k), series_.start.transposed().some_rows(live_[k], 1));
    }
    T *drift = space_.zeros(worker_, 1), *weights = space_.zeros(worker_, 1);
    const T* growth = rounding_growth();
    for (Index t = 0; t < length_; ++t) {
      filter_.go_to(t, t == 0);
      for (Index j = 0; j < space_.size(); ++j) {
        filter_.largest[j] = std::max(filter_.largest[j], space_.row(filter_.state, j)[j]);
      }
      space_.clear(weights, 1);
      for (Index i = 0; i < m_; ++i) observe(t, i, weights);
      for (Index k = 1; k < count; ++k) {
        for (Index j = 0; j < d; ++j) {
          const double size = double(32 + growth[j] * T(t)) * mean(k)[j];
          rounding_[k] += weights[j] * size * size;
        }
      }
      if (states_) space_.copy(saved(t), filter_.state, filter_.height());
      filter_.predict();
      filter_.forget();
      if (t == 0 || series_.drift.rows > 1) space_.read(drift, packed(at(series_.drift, t), 1, d));
      space_.add(mean(0), 1, drift);
    }
  }

  // Integrates out the unknown part of the start, as `fit` in `regression.py` does. It leaves the
  // cotangents of the whitened innovations for `backward`.
  T fit(const Matrix<T>& all_precisions, std::array<bool, 3>& faults) {
    const Index rows = whitened_.rows, k = filter_.columns - 1;
    const Matrix<T> x = whitened_.block(0, 1, rows, k);
    const Matrix<T> factor = worker_.matrix<T>(k, k), root = worker_.matrix<T>(k, k);
    T *precisions = worker_.array<T>(k), *mean = worker_.array<T>(k);
    double value = -log_variances_.value() / 2;
    faults = {!is_clear_, false, false};
    for (Index j = 0, next = 0; j < all_precisions.columns; ++j) {
      if (next < k && live_[next + 1] == j + 1) {
        precisions[next++] = all_precisions[j];
      } else {
        value -= std::log(double(all_precisions[j])) / 2;
        if (!(all_precisions[j] > 0)) faults[1] = faults[2] = true;
      }
    }
    const Matrix<T> basis = worker_.copy(x);
    auto* pulls = worker_.zeros<double>(k);
    if (k > 0) orthonormalise(worker_, basis, precisions, factor, root);
    for (Index i = 0; i < rows; ++i) {
      for (Index j = 0; j < k; ++j) pulls[j] += double(basis(i, j)) * whitened_(i, 0);
    }
    for (Index i = 0; i < k; ++i) {
      double sum = 0;
      for (Index j = i; j < k; ++j) sum -= root(i, j) * pulls[j];
      mean[i] = T(sum);
      value -= precisions[i] * sum * sum / 2 + std::log(double(factor(i, i)));
      find_faults(factor, root, i, precisions[i], faults);
    }
    bars_ = worker_.matrix<T>(rows, k + 1);
    const Matrix<T> of_columns = bars_.block(0, 1, rows, k);
    if (keeps_gains_ && k > 0) {
      multiply(of_columns, Mode::replace, -1, basis, root.transposed(), worker_.threads);
    }
    for (Index i = 0; i < rows; ++i) {
      const T residual = whitened_(i, 0) + dot(x.row(i), mean, k);
      value -= double(residual) * residual / 2;
      bars_(i, 0) = -residual;
      for (Index j = 0; j < k && keeps_gains_; ++j) of_columns(i, j) -= residual * mean[j];
    }
    return T(value);
  }

  // Each array of `in_chain` and `in_series` that is there gets the gradient in that array.
  void backward(const Chain<T>& in_chain, const Series<T>& in_series) {
    const Index d = space_.d, n = space_.size(), w = space_.width(), count = filter_.columns;
    const Gradient<T> in_transition(worker_, in_chain.transition, d, d, w);
    const Gradient<T> in_noise(worker_, in_chain.noise, d, d, w);
    const Gradient<T> in_readout(worker_, in_chain.readout, m_, d, w);
    const Gradient<T> in_variances(worker_, in_chain.variances, 1, m_, m_);
    const Gradient<T> in_drift(worker_, in_series.drift, 1, d, w);
    T *bar = space_.zeros(worker_, filter_.height()), *spare = filter_.spare;
    T *vectors = space_.zeros(worker_, 2), *v_bar = worker_.array<T>(count);
    const auto square = [&](T* rows) { return space_.view(rows, n); };
    const auto means = [&](T* rows) { return space_.view(filter_.mean(rows, 0), count); };
    fill(in_series.data, T{});
    for (Index t = length_ - 1; t >= 0; --t) {
      filter_.go_to(t, t == length_ - 1, false);
      if (t < length_ - 1) {  // No transition follows the last step.
        const Matrix<T> f = square(filter_.transition);
        space_.product(space_.view(spare, n + count), space_.view(bar, n + count), f);
        if (in_transition) {
          const Matrix<T> sum = square(in_transition.rows);
          space_.product(sum, Mode::add, 2, square(spare), square(saved(t)));
          space_.product(sum, Mode::add, 1, means(bar).transposed(), means(saved(t)));
        }
        if (in_noise) space_.add(in_noise.rows, 1, bar, n);
        space_.add(in_drift.rows, 1, filter_.mean(bar, 0));
        space_.product(square(bar), f.transposed(), square(spare));
        space_.mirror(bar);
        space_.copy(filter_.mean(bar, 0), filter_.mean(spare, 0), count);
      }
      for (Index i = m_ - 1; i >= 0; --i) {
        if (!chain_.seen(t, i)) continue;
        T* h_bar = in_readout ? space_.row(in_readout.rows, i) : nullptr;
        in_variances.rows[i] += unobserve(t, i, bar, vectors, v_bar, h_bar);
        if (in_series.data) in_series.data(t, i) = v_bar[0];
      }
      for (const auto* sum : {&in_transition, &in_noise, &in_readout, &in_variances, &in_drift}) {
        sum->finish(t);
      }
    }
    space_.mirror(bar);
    space_.write(in_chain.start, bar);
    fill(in_series.start, T{});
    for (Index k = 0; k < count && in_series.start; ++k) {
      space_.write(in_series.start.transposed().some_rows(live_[k], 1), filter_.mean(bar, k));
    }
  }

 private:
  T* mean(Index k) const { return filter_.mean(filter_.state, k); }
  T* saved(Index t) const { return space_.row(states_, t * filter_.height()); }

  // A transition that is not made of whole numbers adds its rounding at every step.
  const T* rounding_growth() const {
    T* growth = space_.zeros(worker_, 1);
    const Matrix<T> rows =
        packed(chain_.transition.data, chain_.transition.rows * space_.d, space_.d);
    for (Index i = 0; i < rows.rows && filter_.columns > 1; ++i) {
      for (Index j = 0; j < rows.columns && growth[i % space_.d] == 0; ++j) {
        if (rows(i, j) != std::rint(rows(i, j))) growth[i % space_.d] = 4;
      }
    }
    return growth;
  }

  void observe(Index t, Index i, T* weights) {
    const Index place = t * m_ + i;
    if (!chain_.seen(t, i)) {
      std::fill_n(whitened_.row(place), filter_.columns, T{});
      return;
    }
    T *h = space_.row(filter_.readout, i), *gain = space_.row(gains_, keeps_gains_ ? place : 0);
    const T variance = filter_.observe(h, at(chain_.variances, t)[i], gain);
    const T scale = scales_[place] = 1 / std::sqrt(variance);
    is_clear_ &= filter_.is_above_rounding(variance, h);
    log_variances_.add(variance);
    space_.add(weights, scale * scale, filter_.squares);
    for (Index k = 0; k < filter_.columns; ++k) {
      const T innovation = (k == 0 ? series_.data(t, i) : 0) - space_.dot(h, mean(k));
      space_.add(mean(k), innovation, gain);
      whitened_(place, k) = innovation * scale;
    }
  }

  // Takes `bar` back through one observation, and gives the gradient in its noise's variance.
  T unobserve(Index t, Index i, T* bar, T* vectors, T* v_bar, T* h_bar) const {
    const Index place = t * m_ + i, count = filter_.columns;
    T *h = space_.row(filter_.readout, i), *gain = space_.row(gains_, place);
    T *pulled = vectors, *c_bar = space_.row(vectors, 1);
    const T scale = scales_[place], *whitened = whitened_.row(place);
    space_.combine(pulled, gain, bar);
    space_.clear(c_bar, 1);
    space_.add(c_bar, -1, pulled);
    for (Index k = 0; k < count; ++k) {
      v_bar[k] = bars_(place, k) * scale + space_.dot(gain, filter_.mean(bar, k));
      space_.add(c_bar, whitened[k] * scale, filter_.mean(bar, k));
      space_.add(filter_.mean(bar, k), -v_bar[k], h);
    }
    const T s_bar =
        -(1 + dot(bars_.row(place), whitened, count)) * scale * scale / 2 - space_.dot(gain, c_bar);
    space_.add(c_bar, -1, pulled);
    space_.add(c_bar, s_bar, h);
    space_.add_symmetric(bar, c_bar, h);
    if (h_bar) {
      T* state = saved(t);
      const T variance = 1 / scale / scale;
      space_.add_outer(state, variance, gain, gain);
      space_.combine(pulled, c_bar, state);
      space_.add(pulled, s_bar * variance, gain);
      for (Index k = 0; k < count; ++k) {
        space_.add(filter_.mean(state, k), -whitened[k] / scale, gain);
        space_.add(pulled, -v_bar[k], filter_.mean(state, k));
      }
      space_.add(h_bar, 1, pulled);
    }
    return s_bar;
  }

  // `_faults` in `regression.py`, for unknown j.
  void find_faults(const Matrix<T>& factor, const Matrix<T>& root, Index j, T precision,
                   std::array<bool, 3>& faults) const {
    const double u = Limits<T>::epsilon(), pivot = std::abs(factor(j, j));
    const double norm = std::sqrt(dot(factor.row(j), factor.row(j), j + 1));
    const double terms = double(std::max<Index>(whitened_.rows, 1));
    if (pivot > std::sqrt(least_nonzero_eigenvalue<T>) * norm) return;
    if (std::sqrt(precision) > 32 * std::sqrt(terms) * u * norm) return;
    double doubt = 0;
    for (Index i = 0; i <= j; ++i) doubt += u * std::sqrt(rounding_[i + 1]) * std::abs(root(i, j));
    faults[1] |= !(doubt < 1 && pivot != 0);
    faults[2] |= !(doubt < 32 * std::pow(u, 0.4) && pivot != 0);
  }

  Worker& worker_;
  const Space<T, D> space_;
  const Chain<T> chain_;
  const Series<T> series_;
  const std::vector<Index> live_;
  Filter<T, D> filter_;
  const Index length_, m_;
  const bool keeps_gains_;
  Matrix<T> whitened_, bars_;  // v / √s for each observation, and its cotangent
  T *scales_, *gains_, *states_ = nullptr;
  double* rounding_;  // about the square of that in each column of `whitened_`, over u²
  SumOfLogs log_variances_;
  bool is_clear_ = true;
};

template <class T>
void series_likelihood(Call& call) {
  const Chains<T> chains(call);
  const auto starts = operand<T>(call, "dk"), drifts = operand<T>(call, "Dd");
  const auto data = operand<T>(call, "tm"), precisions = operand<T>(call, "z");
  require(call.size('k') == call.size('z') + 1, "the start has its mean, and a column for each z");
  require_steps(call, 'D');
  const auto values = result<T>(call, ""), all_faults = result<T>(call, "3");
  std::vector<Batch<T>> gradients;
  for (const char* axes : {"dd", "Fdd", "Qdd", "Hmd", "Rm", "dk", "Dd", "tm"}) {
    gradients.push_back(result<T>(call, axes));
  }
  const bool goes_back = std::any_of(gradients.begin(), gradients.end(),
                                     [](const Batch<T>& x) { return x.data != nullptr; });
  const bool keeps_states = gradients[1].data || gradients[3].data;
  for_items(call.threads(), call.members(), chains.work, [&](Worker& worker, Index i) {
    in_space<T>(call.size('d'), [&](const auto& space) {
      Likelihood pass(worker, space, chains[i], Series<T>{starts[i], drifts[i], data[i]}, goes_back,
                      keeps_states);
      pass.forward();
      std::array<bool, 3> faults{};
      fill(values[i], pass.fit(precisions[i], faults));
      assign(all_faults[i], [&](Index, Index j) { return faults[j]; });
      const auto in = [&](Index array) { return gradients[array][i]; };
      if (goes_back) pass.backward({in(0), in(1), in(2), in(3), in(4), {}}, {in(5), in(6), in(7)});
    });
  });
}

// The covariance of each state, given the observations before it.
template <class T>
void series_predictions(Call& call) {
  const Chains<T> chains(call);
  const auto predictions = result<T>(call, "tdd");
  for_items(call.threads(), call.members(), chains.work, [&](Worker& worker, Index member) {
    in_space<T>(call.size('d'), [&](const auto& space) {
      const Chain<T> chain = chains[member];
      const Matrix<T> found = predictions[member];
      Filter filter(worker, space, chain, 0);
      T* gain = space.zeros(worker, 1);
      for (Index t = 0; t < found.rows; ++t) {
        space.write(packed(found.row(t), space.d, space.d), filter.state);
        filter.go_to(t, t == 0);
        for (Index i = 0; i < chain.seen.columns; ++i) {
          if (!chain.seen(t, i)) continue;
          filter.observe(space.row(filter.readout, i), at(chain.variances, t)[i], gain);
        }
        filter.predict();
      }
    });
  });
}

}  // namespace

bool run_likelihood(std::string_view name, Call& call) {
  return run_among(name, call,
                   {TANGENTS_KERNEL(series_likelihood), TANGENTS_KERNEL(series_predictions)});
}

}  // namespace tangents::TANGENTS_VECTORS
