// A state-space model as its kernels read it, and the small algebra of one step.
//
// An array that may vary in time has a row for each step, or a single one for them all.
#pragma once

#include "algebra.h"
#include "kernel.h"

namespace tangents::TANGENTS_VECTORS {

// Step t of an array, or its last if it has no more.
template <class T>
T* at(const Matrix<T>& steps, Index t) {
  return steps.row(std::min(t, steps.rows - 1));
}

// N numbers, in as many of the processor's vectors as they fill.
template <class T, int N>
struct Piece {
  static constexpr Index lanes = std::min(lane_count<T>, N), count = N / lanes;
  using V = Vector<T, lanes>;
  V parts[count] = {};

  static Piece at(const T* x) {
    Piece found;
    for (Index i = 0; i < count; ++i) found.parts[i] = load<V>(x + i * lanes);
    return found;
  }
  void write(T* x) const {
    for (Index i = 0; i < count; ++i) store(x + i * lanes, parts[i]);
  }
  Piece plus(T weight, const Piece& other) const {
    Piece found;
    for (Index i = 0; i < count; ++i) found.parts[i] = parts[i] + weight * other.parts[i];
    return found;
  }
};

// Arrays whose rows are vectors in the space of the state, padded with zeros to the width D. The
// compiler then knows how long each loop is. For a large state D is 0, and a row is several pieces.
template <class T, int D>
class Space {
 public:
  explicit Space(Index size) : d(size) {}

  const Index d;  // the model's own size
  // The smallest states are padded with rows as well.
  Index size() const { return 0 < D && D <= 4 ? D : d; }
  Index width() const { return D > 0 ? D : (d + piece - 1) / piece * piece; }

  T* zeros(Worker& worker, Index rows) const { return worker.zeros<T>(rows * width()); }
  T* row(T* rows, Index i) const { return rows + i * width(); }
  // The first `size()` columns of some rows, which lie `spacing` widths apart.
  Matrix<T> view(T* rows, Index count, Index spacing = 1) const {
    return {rows, count, size(), spacing * width()};
  }

  // Copies rows of d entries from the model, or back to it.
  void read(T* rows, const Matrix<T>& given, Index spacing = 1) const {
    for (Index i = 0; i < given.rows; ++i) {
      for (Index j = 0; j < width(); ++j) row(rows, i * spacing)[j] = j < d ? given(i, j) : 0;
    }
  }
  void write(const Matrix<T>& found, T* rows, Index spacing = 1) const {
    assign(found, view(rows, found.rows, spacing));
  }

  void copy(T* to, const T* from, Index rows) const {
    for (Index j = 0; j < rows * width(); j += piece) P::at(from + j).write(to + j);
  }
  void clear(T* to, Index rows) const {
    for (Index j = 0; j < rows * width(); j += piece) P{}.write(to + j);
  }
  void add(T* y, T weight, const T* x, Index rows = 1) const {
    for (Index j = 0; j < rows * width(); j += piece) {
      P::at(y + j).plus(weight, P::at(x + j)).write(y + j);
    }
  }
  T dot(const T* x, const T* y) const {
    using V = typename P::V;
    V sum{};
    for (Index j = 0; j < width(); j += P::lanes) sum += load<V>(x + j) * load<V>(y + j);
    return total(sum);
  }

  // c = `weight` a b, or c += that. The rows of c and of b are padded.
  [[gnu::always_inline]] void product(const Matrix<T>& c, Mode mode, T weight, const Matrix<T>& a,
                                      const Matrix<T>& b) const {
    if (D == 0 && c.rows > 1) {
      blocked::multiply<T>({c.data, c.rows, width(), c.down}, mode, weight, a,
                           {b.data, a.columns, width(), b.down}, {});
      return;
    }
    Index i = 0;
    for (; i + 4 <= c.rows && P::count <= 2; i += 4) product_rows<4>(i, c, mode, weight, a, b);
    for (; i < c.rows; ++i) product_rows<1>(i, c, mode, weight, a, b);
  }
  [[gnu::always_inline]] void product(const Matrix<T>& c, const Matrix<T>& a,
                                      const Matrix<T>& b) const {
    product(c, Mode::replace, 1, a, b);
  }
  // y = xᵀ S, for a square S.
  void combine(T* y, T* x, T* square) const {
    product(view(y, 1), view(x, 1), view(square, size()));
  }

  // S += `weight` x yᵀ.
  void add_outer(T* square, T weight, const T* x, const T* y) const {
    for (Index j = 0; j < width(); j += piece) {
      const P scaled = P{}.plus(weight, P::at(y + j));
      for (Index i = 0; i < size(); ++i) {
        P::at(row(square, i) + j).plus(x[i], scaled).write(row(square, i) + j);
      }
    }
  }
  // S += (x yᵀ + y xᵀ) / 2.
  void add_symmetric(T* square, const T* x, const T* y) const {
    for (Index j = 0; j < width(); j += piece) {
      const P of_x = P{}.plus(0.5, P::at(x + j)), of_y = P{}.plus(0.5, P::at(y + j));
      for (Index i = 0; i < size(); ++i) {
        P::at(row(square, i) + j).plus(x[i], of_y).plus(y[i], of_x).write(row(square, i) + j);
      }
    }
  }

  // Takes the upper triangle from the lower.
  void mirror(T* square) const {
    for (Index i = 1; i < size(); ++i) {
      for (Index j = 0; j < i; ++j) row(square, j)[i] = row(square, i)[j];
    }
  }

 private:
  static constexpr int piece = D > 0 ? D : 16;
  using P = Piece<T, piece>;

  template <int R>
  [[gnu::always_inline]] void product_rows(Index top, const Matrix<T>& c, Mode mode, T weight,
                                           const Matrix<T>& a, const Matrix<T>& b) const {
    for (Index j = 0; j < width(); j += piece) {
      P sums[R];
      for (Index k = 0; k < a.columns; ++k) {
        for (Index i = 0; i < R; ++i) sums[i] = sums[i].plus(a(top + i, k), P::at(b.row(k) + j));
      }
      for (Index i = 0; i < R; ++i) {
        T* to = c.row(top + i) + j;
        (mode == Mode::add ? P::at(to) : P{}).plus(weight, sums[i]).write(to);
      }
    }
  }
};

// Calls `function(space)`, with the space for states of size d.
template <class T, int D = 2, class F>
void in_space(Index d, const F& function) {
  if constexpr (D > 16) {
    function(Space<T, 0>(d));
  } else if (d <= D) {
    function(Space<T, D>(d));
  } else {
    in_space<T, 2 * D>(d, function);
  }
}

// The covariances of one model, as `Chain` in `kalman.py` holds them.
template <class T>
struct Chain {
  Matrix<T> start, transition, noise, readout, variances;
  Matrix<bool> seen;
};

inline void require_steps(const Call& call, char axis) {
  const Index steps = call.size(axis), length = call.size('t');
  require(steps > 0 && length > 0, "a series needs at least one step");
  require(steps == 1 || steps == length || steps == length - 1, "an array has the wrong length");
}

template <class T>
class Chains {
 public:
  explicit Chains(Call& call)
      : start_(operand<T>(call, "dd")),
        transition_(operand<T>(call, "Fdd")),
        noise_(operand<T>(call, "Qdd")),
        readout_(operand<T>(call, "Hmd")),
        variances_(operand<T>(call, "Rm")),
        seen_(operand<bool>(call, "tm")) {
    for (const char axis : {'F', 'Q', 'H', 'R'}) require_steps(call, axis);
    const auto d = double(call.size('d') + 4), m = double(call.size('m'));
    work = 10 * double(call.size('t')) * d * d * (d + m);
  }

  Chain<T> operator[](Index i) const {
    return {start_[i], transition_[i], noise_[i], readout_[i], variances_[i], seen_[i]};
  }

  double work = 0;

 private:
  Batch<T> start_, transition_, noise_, readout_, variances_;
  Batch<bool> seen_;
};

// The padded arrays of the present step, which are read again only if they vary.
template <class T, int D>
struct Step {
  Space<T, D> space;
  Chain<T> chain;
  T *transition, *transposed, *noise, *readout;
  // The largest variance of each coordinate whose rounding is still there, and about how much of
  // that a step keeps.
  T *largest, *kept, *squares;

  Step(Worker& worker, const Space<T, D>& of_state, const Chain<T>& model)
      : space(of_state),
        chain(model),
        transition(space.zeros(worker, space.size())),
        transposed(space.zeros(worker, space.size())),
        noise(space.zeros(worker, space.size())),
        readout(space.zeros(worker, model.seen.columns)),
        largest(space.zeros(worker, 1)),
        kept(space.zeros(worker, 1)),
        squares(space.zeros(worker, 1)) {}

  void go_to(Index t, bool is_first, bool is_forward = true) {
    const Index d = space.d;
    if (is_first || chain.readout.rows > 1) {
      space.read(readout, packed(at(chain.readout, t), chain.seen.columns, d));
    }
    if (is_first || chain.transition.rows > 1) {
      const Matrix<T> given = packed(at(chain.transition, t), d, d);
      space.read(transition, given);
      if (is_forward) space.read(transposed, given.transposed());
      for (Index i = 0; i < d && is_forward; ++i) {
        kept[i] = std::min(dot(given.row(i), given.row(i), d), T(1));
      }
    }
    if (is_forward && (is_first || chain.noise.rows > 1)) {
      space.read(noise, packed(at(chain.noise, t), d, d));
    }
  }

  // Whether an observation's variance stands out from the rounding of the `largest` so far.
  bool is_above_rounding(T variance, const T* h) const {
    for (Index j = 0; j < space.width(); ++j) squares[j] = h[j] * h[j];
    return variance > least_nonzero_eigenvalue<T> * space.dot(squares, largest);
  }
  void forget() const {
    for (Index j = 0; j < space.width(); ++j) largest[j] *= kept[j];
  }
};

// The columns of the start's mean that are not zero, with the first always among them. The others
// stay zero for ever, so the filter leaves them out.
template <class T>
std::vector<Index> live_columns(const Matrix<T>& start) {
  std::vector<Index> found;
  for (Index k = 0; k < start.columns; ++k) {
    bool is_live = k == 0;
    for (Index i = 0; i < start.rows; ++i) is_live |= start(i, k) != 0;
    if (is_live) found.push_back(k);
  }
  return found;
}

}  // namespace tangents::TANGENTS_VECTORS
