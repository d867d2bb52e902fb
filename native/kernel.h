// How a kernel takes its arrays, runs over their batch, and is found by its name.
#pragma once

#include <initializer_list>
#include <utility>

#include "matrix.h"

namespace tangents::TANGENTS_VECTORS {

template <class T>
struct Batch : Members {
  Matrix<T> operator[](Index member) const {
    return data ? packed(static_cast<T*>(data) + start(member), rows, columns) : Matrix<T>{};
  }
};

template <class T>
Batch<T> operand(Call& call, std::string_view axes) {
  return {call.operand(type_of<T>, axes)};
}
template <class T>
Batch<T> result(Call& call, std::string_view axes) {
  return {call.result(type_of<T>, axes)};
}

// Calls `item(worker, i)` for each i below `count`. Each takes about `work` flops.
template <class F>
void for_items(const Threads& threads, Index count, double work, const F& item) {
  const Index shares = std::min(count, 4 * threads.count());
  const bool is_shared = work * double(count) >= Threads::least_shared_work;
  const Index runs = is_shared ? shares : std::min<Index>(count, 1);
  threads.for_each(runs, work * double(count), [&](Index run) {
    Worker worker(count < 2 * threads.count() ? threads : Threads{});
    for (Index i = count * run / runs; i < count * (run + 1) / runs; ++i) {
      const Worker::Scope scope(worker);
      item(worker, i);
    }
  });
}

// Calls `kernel(worker, matrices...)` with each member's share of the arrays.
template <class F, class... T>
void for_members(const Call& call, double work, const F& kernel, const Batch<T>&... arrays) {
  for_items(call.threads(), call.members(), work,
            [&](Worker& worker, Index member) { kernel(worker, arrays[member]...); });
}

// Up to this many entries, a whole group of members is turned by shuffling vectors.
constexpr Index most_shuffled = 64;

// A group's members lie one after another, and their lanes are the transpose of that. To interleave
// the two halves of an array doubles each entry's place, modulo the last. So one such riffle for
// each bit of a lane's number gives the lanes, and as many inverse riffles give the members back.
template <bool IsInverse, class T, int... I>
void riffle(T* to, const T* from, Index size, std::integer_sequence<int, I...>) {
  constexpr int width = sizeof...(I), half = width / 2;
  const auto source = [&](Index k) { return load<Lanes<T>>(from + k * width); };
  const Index pairs = size / 2, odd = size % 2;
  for (Index j = 0; j < pairs; ++j) {
    if constexpr (IsInverse) {  // the first half takes the even places, and the second the odd ones
      store(to + j * width, shuffled<2 * I...>(source(2 * j), source(2 * j + 1)));
      store(to + (pairs + odd + j) * width,
            shuffled<2 * I + 1 ...>(source(2 * j + odd), source(2 * j + odd + 1)));
    } else {
      const Lanes<T> a = source(j), b = source(pairs + j), c = source(pairs + j + odd);
      store(to + 2 * j * width, odd ? shuffled<I / 2 + I % 2 * (width + half)...>(a, b)
                                    : shuffled<I / 2 + I % 2 * width...>(a, b));
      store(to + (2 * j + 1) * width, odd ? shuffled<I / 2 + (I % 2 ? width : half)...>(a, c)
                                          : shuffled<I / 2 + half + I % 2 * width...>(a, c));
    }
  }
  if (!odd) return;
  if constexpr (IsInverse) {
    store(to + pairs * width, shuffled<2 * I + I / half...>(source(size - 1), source(0)));
  } else {
    store(to + (size - 1) * width,
          shuffled<I / 2 + I % 2 * (width + half)...>(source(pairs), source(size - 1)));
  }
}

template <bool IsInverse, class T>
void turn(T* to, const T* from, Index size) {
  if (size == 1) return store(to, load<Lanes<T>>(from));
  alignas(Lanes<T>) T spare[2][most_shuffled * lane_count<T>];
  for (int left = lane_count<T> / 2, side = 0; left > 0; left /= 2, side = 1 - side) {
    T* next = left == 1 ? to : spare[side];
    riffle<IsInverse>(next, from, size, std::make_integer_sequence<int, lane_count<T>>{});
    from = next;
  }
}

// The members from `first` on, with one in each lane. Spare lanes repeat the last member.
template <class T>
Matrix<Lanes<T>> gathered(Worker& worker, const Batch<T>& batch, Index first, Index count) {
  if (!batch.data) return {};
  const Index size = batch.rows * batch.columns;
  const auto lanes = packed(worker.array<Lanes<T>>(size), batch.rows, batch.columns);
  if (batch.is_result) return lanes;
  if (count == lane_count<T> && size <= most_shuffled && !batch.is_broadcast) {
    turn<false>(reinterpret_cast<T*>(lanes.data), batch[first].data, size);
    return lanes;
  }
  std::array<const T*, lane_count<T>> members;
  for (Index lane = 0; lane < lane_count<T>; ++lane) {
    members[lane] = batch[first + std::min(lane, count - 1)].data;
  }
  for (Index i = 0; i < size; ++i) {
    Lanes<T> entries;
    for (Index lane = 0; lane < lane_count<T>; ++lane) entries[lane] = members[lane][i];
    lanes[i] = entries;
  }
  return lanes;
}

template <class T>
void scatter(const Matrix<Lanes<T>>& lanes, const Batch<T>& batch, Index first, Index count) {
  if (!lanes || !batch.is_result) return;
  const Index size = batch.rows * batch.columns;
  T* members = batch[first].data;
  if (count == lane_count<T> && size <= most_shuffled) {
    turn<true>(members, reinterpret_cast<const T*>(lanes.data), size);
    return;
  }
  const auto copy = [&](auto lanes_used) {
    for (Index i = 0; i < size; ++i) {
      for (Index lane = 0; lane < lanes_used; ++lane) members[lane * size + i] = lanes[i][lane];
    }
  };
  // The usual count is known to the compiler, which can then unroll its loop.
  count == lane_count<T> ? copy(std::integral_constant<Index, lane_count<T>>{}) : copy(count);
}

// The same as `for_members`, for a kernel that also takes matrices of `Lanes`. A small matrix does
// not fill the processor's vectors, so a batch of them is vectorised across its members instead.
template <Index MostEntries = 1024, class F, class T, class... Others>
void for_members_in_lanes(const Call& call, double work, const F& kernel, const Batch<T>& array,
                          const Others&... others) {
  constexpr Index width = lane_count<T>;
  const Index members = call.members();
  const Index entries = std::max({array.rows * array.columns, others.rows * others.columns...});
  if (entries > MostEntries || members < std::max<Index>(2, width / 4)) {
    for_members(call, work, kernel, array, others...);
    return;
  }
  const Index groups = (members + width - 1) / width;
  for_items(call.threads(), groups, work * width, [&](Worker& worker, Index group) {
    const Index first = group * width, count = std::min(width, members - first);
    worker.threads = {};
    const auto run = [&](const auto& lanes, const auto&... other_lanes) {
      kernel(worker, lanes, other_lanes...);
      scatter(lanes, array, first, count);
      (scatter(other_lanes, others, first, count), ...);
    };
    run(gathered(worker, array, first, count), gathered(worker, others, first, count)...);
  });
}

// Calls `function(width)`. The compiler is told of a width of a few columns, and unrolls its loops.
template <Index Known = 1, class F>
void with_width(Index width, const F& function) {
  if constexpr (Known > 4) {
    function(width);
  } else if (width == Known) {
    function(std::integral_constant<Index, Known>{});
  } else {
    with_width<Known + 1>(width, function);
  }
}

// The same for the smallest matrices, whose loops would cost more than their arithmetic. All that
// the function calls is compiled again for each of their sizes.
template <Index Known = 2, class F>
void with_size(Index size, const F& function) {
  if constexpr (Known > 3) {
    function(size);
  } else if (size == Known) {
    [&]() __attribute__((flatten)) { function(std::integral_constant<Index, Known>{}); }();
  } else {
    with_size<Known + 1>(size, function);
  }
}

struct Kernel {
  std::string_view name;
  void (*in_float32)(Call&);
  void (*in_float64)(Call&);
};

// NOLINTNEXTLINE(bugprone-macro-parentheses): the name of a template takes none
#define TANGENTS_KERNEL(name) (Kernel{#name, name<float>, name<double>})

// Runs the kernel of that name, if it is among these.
inline bool run_among(std::string_view name, Call& call, std::initializer_list<Kernel> kernels) {
  for (const Kernel& kernel : kernels) {
    if (kernel.name != name) continue;
    (call.precision() == Type::float32 ? kernel.in_float32 : kernel.in_float64)(call);
    return true;
  }
  return false;
}

// Each of these is in the file of that name.
bool run_dense(std::string_view name, Call& call);
bool run_gaussian(std::string_view name, Call& call);
bool run_low_rank(std::string_view name, Call& call);
bool run_sparse(std::string_view name, Call& call);
bool run_bands(std::string_view name, Call& call);
bool run_toeplitz(std::string_view name, Call& call);
bool run_recurrences(std::string_view name, Call& call);
bool run_likelihood(std::string_view name, Call& call);
bool run_smoother(std::string_view name, Call& call);
bool run_posterior(std::string_view name, Call& call);

}  // namespace tangents::TANGENTS_VECTORS
