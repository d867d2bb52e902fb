// Views of matrices, and the memory in which a kernel works.
#pragma once

#include <algorithm>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#include "numbers.h"

namespace tangents::TANGENTS_VECTORS {

// Which entries count. The others are zero in an operand, and are not needed in a result.
enum class Part : std::uint8_t { whole, lower, upper };

// A view, which owns nothing. Entry (i, j) lies `down` × i + `across` × j places after the first.
template <class T>
struct Matrix {
  T* data = nullptr;
  Index rows = 0, columns = 0, down = 0, across = 1;
  Part part = Part::whole;

  explicit operator bool() const { return data != nullptr; }
  T& operator()(Index i, Index j) const { return data[i * down + j * across]; }
  T& operator[](Index j) const { return data[j]; }  // of a vector
  T* row(Index i) const { return data + i * down; }

  Matrix block(Index i, Index j, Index height, Index width) const {
    return {data + i * down + j * across, height, width, down, across};
  }
  Matrix some_rows(Index i, Index height) const { return block(i, 0, height, columns); }
  Matrix lower() const { return {data, rows, columns, down, across, Part::lower}; }
  Matrix upper() const { return {data, rows, columns, down, across, Part::upper}; }
  Matrix transposed() const {
    const Part other = part == Part::lower ? Part::upper : Part::lower;
    return {data, columns, rows, across, down, part == Part::whole ? part : other};
  }
};

template <class M>
using EntryOf = std::decay_t<decltype(*std::declval<M>().data)>;

template <class T>
Matrix<T> packed(T* data, Index rows, Index columns) {
  return {data, rows, columns, columns};
}

// Sets each entry to `value(i, j)`.
template <class T, class F>
void assign(const Matrix<T>& a, const F& value) {
  for (Index i = 0; i < a.rows; ++i) {
    for (Index j = 0; j < a.columns; ++j) a(i, j) = static_cast<T>(value(i, j));
  }
}

template <class T>
void fill(const Matrix<T>& a, T value) {
  assign(a, [&](Index, Index) { return value; });
}

template <class T>
void clear_upper(const Matrix<T>& a) {
  for (Index i = 0; i < std::min(a.rows, a.columns); ++i) {
    for (Index j = i + 1; j < a.columns; ++j) a(i, j) = T{};
  }
}

// Calls `visit(i, j)` for j ≤ i < n.
template <class F>
void for_lower(Index n, const F& visit) {
  for (Index i = 0; i < n; ++i) {
    for (Index j = 0; j <= i; ++j) visit(i, j);
  }
}

// Sets both (i, j) and (j, i) to `half(i, j) + half(j, i)`, or only the first if a is `lower`. It
// may read a itself. Large arrays are only read along rows, and each tile is turned in the cache.
template <class T, class F>
void symmetrise(const Matrix<T>& a, const Threads& threads, const F& half) {
  const Index n = a.rows;
  const bool is_whole = a.part == Part::whole;
  if constexpr (is_scalar<T>) {
    constexpr Index side = 32;
    const Index strips = (n + side - 1) / side;
    threads.for_each(strips, 30.0 * double(n) * double(n), [&](Index strip) {
      const Index top = (strips - 1 - strip) * side, height = std::min(side, n - top);
      T ours[side][side], theirs[side][side];
      for (Index left = 0; left <= top; left += side) {
        const Index width = std::min(side, n - left);
        for (Index j = 0; j < width; ++j) {
          for (Index i = 0; i < height; ++i) theirs[j][i] = half(left + j, top + i);
        }
        for (Index i = 0; i < height; ++i) {
          for (Index j = 0; j < width; ++j) ours[i][j] = half(top + i, left + j);
          for (Index j = 0; j < width; ++j) theirs[j][i] = ours[i][j] += theirs[j][i];
          std::copy_n(ours[i], width, a.row(top + i) + left);
        }
        for (Index j = 0; j < width && is_whole; ++j) {
          std::copy_n(theirs[j], height, a.row(left + j) + top);
        }
      }
    });
  } else {
    for (Index i = 0; i < n; ++i) {
      for (Index j = 0; j <= i; ++j) a(i, j) = a(j, i) = half(i, j) + half(j, i);
    }
  }
}

template <class T>
void mirror(const Matrix<T>& a) {
  for_lower(a.rows, [&](Index i, Index j) { a(j, i) = a(i, j); });
}

// Memory that is aligned for any vector, and is not initialised.
class Memory {
 public:
  template <class T>
  T* reserve(Index count) {
    const std::size_t bytes = std::max<Index>(count, 1) * sizeof(T);
    if (bytes > bytes_) {
      data_.reset();
      data_.reset(::operator new(bytes, alignment));
      bytes_ = bytes;
      ask_for_large_pages(data_.get(), bytes);
    }
    return static_cast<T*>(data_.get());
  }

 private:
  static constexpr std::align_val_t alignment{64};
  struct Release {
    void operator()(void* data) const { ::operator delete(data, alignment); }
  };
  std::unique_ptr<void, Release> data_;
  std::size_t bytes_ = 0;
};

// Temporary arrays, and the threads that may help. A loop takes the same arrays at each step, so
// their memory is kept when a `Scope` ends, for the next step to use.
class Worker {
  struct Taken {
    std::size_t bytes = 0, blocks = 0;
  };

 public:
  explicit Worker(const Threads& helpers = {}) : threads(helpers) {}

  class Scope {
   public:
    explicit Scope(Worker& worker) : worker_(worker), taken_(worker.taken_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { worker_.taken_ = taken_; }

   private:
    Worker& worker_;
    Taken taken_;
  };

  template <class T>
  T* array(Index count) {
    const std::size_t bytes = (count * sizeof(T) / 64 + 1) * 64;
    if (bytes <= own_.size() - taken_.bytes) {
      return reinterpret_cast<T*>(&own_[std::exchange(taken_.bytes, taken_.bytes + bytes)]);
    }
    if (taken_.blocks == memory_.size()) memory_.emplace_back();
    return memory_[taken_.blocks++].reserve<T>(count);
  }

  template <class T>
  T* zeros(Index count) {
    T* data = array<T>(count);
    std::fill_n(data, count, T{});
    return data;
  }

  // Long rows are padded to an odd number of cache lines, so that a column uses the whole cache.
  template <class T>
  Matrix<T> matrix(Index rows, Index columns) {
    constexpr Index line = std::max<Index>(64 / sizeof(T), 1);
    const Index down = columns < 8 * line ? columns : ((columns + line - 1) / line | 1) * line;
    return {array<T>(rows * down), rows, columns, down};
  }

  template <class T>
  Matrix<T> copy(const Matrix<T>& a) {
    const Matrix<T> found = matrix<T>(a.rows, a.columns);
    assign(found, a);
    return found;
  }

  Threads threads;

 private:
  // A small call would spend most of its time allocating, so the first arrays lie here. A checker
  // of addresses could not tell those apart, and is given none.
#ifdef __SANITIZE_ADDRESS__
  std::array<std::byte, 1> own_;
#else
  alignas(64) std::array<std::byte, 16384> own_;
#endif
  std::vector<Memory> memory_;
  Taken taken_;
};

}  // namespace tangents::TANGENTS_VECTORS
