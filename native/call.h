// One call of a kernel: its arrays, its options and its threads. Nothing here knows of XLA.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace tangents {

using Index = std::ptrdiff_t;

// Throws unless the condition holds. The caller of the kernel gets the message as an error.
void require(bool condition, const char* message);

// Touching fresh memory can cost more than the arithmetic on it. Large pages take fewer faults.
void ask_for_large_pages(void* data, std::size_t bytes);

enum class Type : std::uint8_t { boolean, int32, float32, float64, other };

template <class T>
constexpr Type type_of = Type::other;
template <>
inline constexpr Type type_of<bool> = Type::boolean;
template <>
inline constexpr Type type_of<std::int32_t> = Type::int32;
template <>
inline constexpr Type type_of<float> = Type::float32;
template <>
inline constexpr Type type_of<double> = Type::float64;

// A row-major array.
struct Buffer {
  Type type;
  void* data;
  const std::int64_t* sizes;
  Index rank;
};

// What a kernel needs from the runtime that calls it.
class Host {
 public:
  virtual ~Host() = default;
  virtual std::int64_t option(std::string_view name) const = 0;
  virtual Index thread_count() const = 0;
  virtual void schedule(void (*task)(void*), void* argument) = 0;
};

// The runtime's threads. By default there are none, and the calling thread does all the work.
class Threads {
 public:
  Threads() = default;
  explicit Threads(Host& host) : host_(&host), count_(host.thread_count()) {}

  Index count() const { return count_; }

  // Calls `item(i)` for each i below `count`. `work` is about the flops of them all.
  template <class F>
  void for_each(Index count, double work, const F& item) const {
    if (count_ < 2 || count < 2 || work < least_shared_work) {
      for (Index i = 0; i < count; ++i) item(i);
    } else {
      share(count, [](const void* f, Index i) { (*static_cast<const F*>(f))(i); }, &item);
    }
  }

  // Waking a thread takes about as long as this many flops.
  static constexpr double least_shared_work = 3e6;

 private:
  void share(Index count, void (*run)(const void*, Index), const void* item) const;

  Host* host_ = nullptr;
  Index count_ = 1;
};

// Where each member of a batch lies in one array. A member is seen as a matrix: a vector is one
// row, and the axes after the first are joined. A result that nobody reads has no data.
struct Members {
  void* data = nullptr;
  Index rows = 1, columns = 1;
  bool is_result = false;
  bool is_broadcast = false;  // along some axis of the batch
  const std::int64_t *own_batch = nullptr, *whole_batch = nullptr;
  Index depth = 0;

  Index start(Index member) const {
    return (is_broadcast ? own_index(member) : member) * rows * columns;
  }
  Index own_index(Index member) const;
};

class Call {
 public:
  // Every array but a `table` starts with the axes of the batch, where 1 stands for any size.
  Call(Host& host, std::vector<Buffer> operands, std::vector<Buffer> results);

  // These take the arrays in order, and check each. `axes` has a letter for each axis of a member,
  // and a letter stands for one size in the whole call. A digit stands for itself.
  Members operand(Type type, std::string_view axes);
  Members table(Type type, std::string_view axes);
  Members result(Type type, std::string_view axes);

  Index size(char axis) const { return sizes_.at(static_cast<std::size_t>(axis)); }
  bool flag(std::string_view name) const { return host_.option(name) != 0; }
  Index members() const { return members_; }
  Threads threads() const { return Threads(host_); }
  Type precision() const { return operands_.at(0).type; }

 private:
  Members checked(const Buffer& buffer, Type type, std::string_view axes, Index depth);

  Host& host_;
  std::vector<Buffer> operands_, results_;
  std::array<Index, 128> sizes_{};
  std::size_t next_operand_ = 0, next_result_ = 0;
  std::uint64_t wanted_;  // a bit for each result, from the next one on
  Index depth_, members_ = 1;
};

// The BLAS's matrix products, in Fortran's convention. They are set once, as the library loads.
template <class T>
using Gemm = void(const char*, const char*, const int*, const int*, const int*, const T*, const T*,
                  const int*, const T*, const int*, const T*, T*, const int*);
extern Gemm<float>* sgemm;
extern Gemm<double>* dgemm;

}  // namespace tangents
