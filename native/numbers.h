// Arithmetic that is written once for a number and for a vector of them.
//
// Like the rest of the kernels, this is compiled once for each width of vector, each time in a
// namespace of its own.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "call.h"

namespace tangents::TANGENTS_VECTORS {

template <class T, int N>
struct VectorOf {
  using Type [[gnu::vector_size(sizeof(T) * N)]] = T;
};
template <class T>
struct VectorOf<T, 1> {
  using Type = T;
};
template <class T, int N>
using Vector = typename VectorOf<T, N>::Type;

template <class T>
constexpr int lane_count = TANGENTS_VECTOR_BYTES / sizeof(T);

// The same entry of several members of a batch.
template <class T>
using Lanes = Vector<T, lane_count<T>>;

template <class T>
constexpr bool is_scalar = std::is_arithmetic_v<T>;

template <class T>
auto first_lane(T x) {
  if constexpr (is_scalar<T>) {
    return x;
  } else {
    return x[0];
  }
}
template <class T>
using Scalar = decltype(first_lane(T{}));
template <class T>
using Limits = std::numeric_limits<Scalar<T>>;

// A float loses digits in a long sum. Lanes hold only small matrices.
template <class T>
using Sum = std::conditional_t<is_scalar<T>, double, T>;

template <class T>
constexpr T constant(double x) {
  return static_cast<Scalar<T>>(x) - T{};
}
template <class T>
T not_a_number() {
  return constant<T>(std::numeric_limits<double>::quiet_NaN());
}

// A truth value for each lane.
template <class T>
using Flag = decltype(T{} == 0);
template <class T>
T one_or_nan(Flag<T> is_valid) {
  return is_valid ? constant<T>(1) : not_a_number<T>();
}

template <class V, class T>
V load(const T* from) {
  V x;
  std::memcpy(&x, from, sizeof x);
  return x;
}
template <class V, class T>
void store(T* to, V x) {
  std::memcpy(to, &x, sizeof x);
}

// The sum of a vector's entries, by halves.
template <class V>
Scalar<V> total(V x) {
  if constexpr (is_scalar<V>) {
    return x;
  } else {
    constexpr int half = sizeof(V) / sizeof(Scalar<V>) / 2;
    const auto halves = load<std::array<Vector<Scalar<V>, half>, 2>>(&x);
    return total(halves[0] + halves[1]);
  }
}

// The entries at these places of a followed by b.
template <int... Places, class V>
V shuffled(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Places...);
#else
  return __builtin_shuffle(a, b, decltype(a == b){Places...});
#endif
}

template <class T>
T square_root(T x) {
  if constexpr (is_scalar<T>) {
    return std::sqrt(x);
  } else {
    T roots{};
    for (int lane = 0; lane < lane_count<Scalar<T>>; ++lane) roots[lane] = std::sqrt(x[lane]);
    return roots;
  }
}

// The integer with the bits of a T.
template <class T>
using Bits = Vector<std::conditional_t<sizeof(Scalar<T>) == 4, std::int32_t, std::int64_t>,
                    sizeof(T) / sizeof(Scalar<T>)>;
template <class T>
constexpr int mantissa_bits = Limits<T>::digits - 1;
template <class T>
constexpr int bias = Limits<T>::max_exponent - 1;

// floor(log₂ |x|).
template <class T>
Bits<T> binary_exponent(T x) {
  return ((load<Bits<T>>(&x) >> mantissa_bits<T>)&(2 * bias<T> + 1)) - bias<T>;
}

// 2 to the power of the exponent, which is first brought within ±`limit`.
template <class T>
T power_of_two(Bits<T> exponent, int limit) {
  const Bits<T> most = Bits<T>{} + limit;
  const Bits<T> within = exponent > most ? most : exponent < -most ? -most : exponent;
  const Bits<T> bits = (within + bias<T>) << mantissa_bits<T>;
  return load<T>(&bits);
}

// The power of two that brings a coordinate with this variance, or this deviation, to units in
// which that is near 1. They are those of `units.py`.
template <class T>
T scale_of_variance(T variance) {
  return power_of_two<T>(-((binary_exponent(variance) + 1) >> 1), (bias<T> + 1) / 2 - 2);
}
template <class T>
T scale_of_deviation(T deviation) {
  return power_of_two<T>(-binary_exponent(deviation * constant<T>(std::sqrt(2.0))), bias<T> - 1);
}

// 2s²/3 + 2s⁴/5 + …, for |s| ≤ 1/3. With s = e / (2 + e), log(1 + e) is s times 2 more than this.
template <class T>
T log_series(T s) {
  T sum{};
  for (int k = mantissa_bits<T> / 3; k > 0; --k) {
    sum = (sum + constant<T>(2.0 / (2 * k + 1))) * (s * s);
  }
  return sum;
}

template <class T>
T logarithm(T x) {
  if constexpr (is_scalar<T>) {
    return std::log(x);
  } else {
    const T scale = scale_of_deviation(x), infinity = constant<T>(HUGE_VAL);
    const T s = (x * scale - 1) / (x * scale + 1);
    const T exponent = __builtin_convertvector(binary_exponent(scale), T);
    const T found = s * (2 + log_series(s)) - exponent * constant<T>(std::log(2.0));
    return x == infinity ? x : x > 0 ? found : x == 0 ? -infinity : not_a_number<T>();
  }
}

// e − log(1 + e), where `ratio` is 1 + e. Near zero the two terms cancel, so a series is used.
template <class T>
T excess_over_log(T e, T ratio) {
  const T s = e / (2 + e);
  return e * e < constant<T>(0.25) ? s * (e - log_series(s)) : e - logarithm(ratio);
}

// The limits at which rounding makes a matrix singular. `singularity.py` gives their reasons.
template <class T>
constexpr Scalar<T> least_definite_eigenvalue = 8 * Limits<T>::epsilon();
template <class T>
constexpr Scalar<T> least_nonzero_eigenvalue = 32 * Limits<T>::epsilon();

}  // namespace tangents::TANGENTS_VECTORS
