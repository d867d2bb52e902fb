// One step of a Cholesky factorisation in blocks, and of the recurrences that stand on it. Sparse
// matrices and wide bands share these.
//
// A *panel* holds some columns of the factor: a lower triangular corner L₁₁ on their own rows, and
// L₂₁ on the later rows that they touch, which are its *boundary*. A *front* is a symmetric matrix
// on all of those rows.
#pragma once

#include "algebra.h"

namespace tangents::TANGENTS_VECTORS {

template <class T>
Matrix<T> corner_of(const Matrix<T>& panel) {
  return panel.some_rows(0, panel.columns);
}

template <class T>
Matrix<T> below_of(const Matrix<T>& panel) {
  return panel.some_rows(panel.columns, panel.rows - panel.columns);
}

// Turns a panel of the matrix into that of its factor. `loss` is what the boundary's own lower
// triangle then loses.
template <class T>
void factorise_panel(Worker& worker, const Matrix<T>& panel, const Matrix<T>& loss) {
  const Matrix<T> corner = corner_of(panel), below = below_of(panel);
  cholesky(corner, worker.threads);
  clear_upper(corner);
  divide(below, corner.lower().transposed(), worker.threads);
  multiply(loss.lower(), below, below.transposed(), worker.threads);
}

// The same step for X Lpᵀ + Lq Xᵀ = D, which turns a panel of D into that of X. On the corner,
// Lq⁻¹ D Lp⁻ᵀ is Lq⁻¹ X plus the transpose of Lp⁻¹ X, and those overlap only on the diagonal.
template <class T>
void change_panel(Worker& worker, const Matrix<T>& p, const Matrix<T>& q, const Matrix<T>& panel,
                  const Matrix<T>& loss) {
  const Worker::Scope scope(worker);
  const Threads& threads = worker.threads;
  const Matrix<T> corner = corner_of(panel), below = below_of(panel), both = worker.copy(corner);
  mirror(both);
  solve(corner_of(q).lower(), both, threads);
  divide(both, corner_of(p).lower().transposed(), threads);
  clear_upper(both);
  for (Index i = 0; i < both.rows; ++i) both(i, i) *= p(i, i) / (p(i, i) + q(i, i));
  multiply(corner, corner_of(q).lower(), both.lower(), threads);
  multiply(below, Mode::add, -1, below_of(q), corner.lower().transposed(), threads);
  divide(below, corner_of(p).lower().transposed(), threads);
  multiply(loss.lower(), below, below_of(p).transposed(), threads);
  multiply(loss.lower(), Mode::add, 1, below_of(q), below.transposed(), threads);
}

// The three blocks of a front that stand on or below its diagonal.
template <class T>
struct Front {
  Matrix<T> whole, corner, below, boundary;

  Front(const Matrix<T>& front, Index width)
      : whole(front),
        corner(front.block(0, 0, width, width)),
        below(front.block(width, 0, front.rows - width, width)),
        boundary(front.block(width, width, below.rows, below.rows)) {}

  void mirror_panel() const {
    mirror(corner);
    assign(whole.block(0, corner.rows, corner.rows, below.rows), below.transposed());
  }
};

// One step of Takahashi's recursion, which completes a front of Z from the block on its boundary.
// With W = L₁₁⁻¹ and Y = L₂₁ W, the inverse has Z₂₁ = −Z₂₂ Y and Z₁₁ = Wᵀ W − Yᵀ Z₂₁.
template <class T>
class Takahashi {
 public:
  Takahashi(Worker& worker, const Matrix<T>& panel)
      : worker_(worker),
        threads_(worker.threads),
        panel_(panel),
        inverse_(worker.matrix<T>(panel.columns, panel.columns).lower()),
        ratios_(worker.copy(below_of(panel))) {
    invert(inverse_, corner_of(panel), threads_);
    divide(ratios_, corner_of(panel).lower(), threads_);
  }

  void complete_inverse(const Front<T>& z) const {
    multiply(z.corner.lower(), inverse_.transposed(), inverse_, threads_);
    add_boundary_terms(z);
    z.mirror_panel();
  }

  // The symmetric Z for which Z L equals `right` on the panel. It overwrites `right`.
  void complete_solution(const Front<T>& z, const Matrix<T>& right) const {
    const Matrix<T> top = corner_of(right), own = below_of(right);
    const Matrix<T> middle = worker_.matrix<T>(top.rows, top.rows);
    divide(own, corner_of(panel_).lower(), threads_);
    multiply(top, Mode::add, -1, own.transposed(), below_of(panel_), threads_);
    multiply(middle.lower(), corner_of(panel_).lower().transposed(), top, threads_);
    mirror(middle);
    sandwich(z.corner, 1, middle);
    add_boundary_terms(z);
    assign(z.below, [&](Index i, Index j) { return z.below(i, j) + own(i, j); });
    z.mirror_panel();
  }

  // The derivative of the complete front `z` of the inverse, as the panel moves by `change`.
  void complete_change(const Front<T>& dz, const Front<T>& z, const Matrix<T>& change) const {
    const Matrix<T> top = corner_of(change).lower(), middle = worker_.copy(corner_of(change));
    const Matrix<T> moved = worker_.copy(below_of(change));  // dY
    multiply(moved, Mode::add, -1, ratios_, top, threads_);
    divide(moved, corner_of(panel_).lower(), threads_);
    solve(corner_of(panel_).lower(), middle, threads_);
    for (Index i = 0; i < middle.rows; ++i) middle(i, i) *= 2;
    mirror(middle);
    sandwich(dz.corner, -1, middle);
    multiply(dz.corner.lower(), Mode::add, -1, moved.transposed(), z.below, threads_);
    multiply(dz.below, Mode::replace, -1, z.boundary, moved, threads_);
    add_boundary_terms(dz, Mode::add);
    dz.mirror_panel();
  }

 private:
  void add_boundary_terms(const Front<T>& z, Mode of_below = Mode::replace) const {
    multiply(z.below, of_below, -1, z.boundary, ratios_, threads_);
    multiply(z.corner.lower(), Mode::add, -1, ratios_.transposed(), z.below, threads_);
  }

  // The lower triangle of `scale` Wᵀ `middle` W. It overwrites `middle`.
  void sandwich(const Matrix<T>& found, double scale, const Matrix<T>& middle) const {
    divide(middle, corner_of(panel_).lower(), threads_);
    multiply(found.lower(), Mode::replace, scale, inverse_.transposed(), middle, threads_);
  }

  Worker& worker_;
  const Threads& threads_;
  Matrix<T> panel_, inverse_, ratios_;
};

}  // namespace tangents::TANGENTS_VECTORS
