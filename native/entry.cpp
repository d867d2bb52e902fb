// What the library exports: one handler for XLA, which runs the kernel that an attribute names.

#include <algorithm>
#include <exception>
#include <string>

#include "analysis.h"
#include "call.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace tangents {

// The kernels are compiled once for each width of vector, in bytes.
// clang-format off
namespace vectors16 { void run(std::string_view kernel, Call& call); }
namespace vectors32 { void run(std::string_view kernel, Call& call); }
namespace vectors64 { void run(std::string_view kernel, Call& call); }
// clang-format on

namespace {

auto widest_kernels([[maybe_unused]] std::int64_t most_bytes) {
#ifdef TANGENTS_HAS_WIDE_VECTORS
  const bool has_32 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_64 = __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  if (has_32 && has_64 && most_bytes >= 64) return vectors64::run;
  if (has_32 && most_bytes >= 32) return vectors32::run;
#endif
  return vectors16::run;
}

class Xla final : public Host {
 public:
  Xla(ffi::ThreadPool pool, ffi::Dictionary attributes) : pool_(pool), attributes_(attributes) {}

  std::int64_t option(std::string_view name) const override {
    const auto found = attributes_.get<std::int64_t>(name);
    require(found.has_value(), "an option is missing");
    return *found;
  }
  Index thread_count() const override { return std::max<Index>(pool_.num_threads(), 1); }

  // Several of a kernel's threads may do this at once, and the pool reports its errors to an object
  // that they would share. It can fail only if there is no pool, and then there is one thread.
  void schedule(void (*task)(void*), void* argument) override {
    pool_.Schedule([task, argument] { task(argument); });
  }

 private:
  ffi::ThreadPool pool_;
  ffi::Dictionary attributes_;
};

Buffer described(const ffi::AnyBuffer& buffer) {
  const auto dtype = buffer.element_type();
  const Type type = dtype == ffi::PRED  ? Type::boolean
                    : dtype == ffi::S32 ? Type::int32
                    : dtype == ffi::F32 ? Type::float32
                    : dtype == ffi::F64 ? Type::float64
                                        : Type::other;
  const auto sizes = buffer.dimensions();
  return {type, buffer.untyped_data(), sizes.begin(), static_cast<Index>(sizes.size())};
}

ffi::Error handle(ffi::ThreadPool pool, ffi::RemainingArgs given, ffi::RemainingRets asked,
                  ffi::Dictionary attributes) {
  const auto name = attributes.get<std::string_view>("kernel");
  if (!name.has_value()) return name.error();
  try {
    std::vector<Buffer> operands, results;
    operands.reserve(given.size());
    results.reserve(asked.size());
    for (std::size_t i = 0; i < given.size(); ++i) {
      operands.push_back(described(given.get<ffi::AnyBuffer>(i).value()));
    }
    for (std::size_t i = 0; i < asked.size(); ++i) {
      results.push_back(described(*asked.get<ffi::AnyBuffer>(i).value()));
    }
    Xla host(pool, attributes);
    Call call(host, std::move(operands), std::move(results));
    widest_kernels(host.option("most_vector_bytes"))(*name, call);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal("The kernel " + std::string(*name) + " failed: " + error.what());
  }
}

}  // namespace
}  // namespace tangents

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    tangents_kernel, tangents::handle,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());

extern "C" void tangents_use_blas(tangents::Gemm<float>* sgemm, tangents::Gemm<double>* dgemm) {
  tangents::sgemm = sgemm;
  tangents::dgemm = dgemm;
}

// Hands each array of the plan to `take`. Returns the factor's size, or −1 after an error. If the
// size is over `limit`, it is a lower bound, and there is no plan.
extern "C" std::int64_t tangents_analyse(std::int64_t n, std::int64_t count,
                                         const std::int32_t* rows, const std::int32_t* columns,
                                         const std::int32_t* order, std::int64_t limit,
                                         void (*take)(const std::int32_t*, std::int64_t)) {
  try {
    const auto found = tangents::analyse({n, count, rows, columns}, order, limit);
    for (const auto* array : {&found.order, &found.nodes, &found.boundaries, &found.entries}) {
      take(array->data(), static_cast<std::int64_t>(array->size()));
    }
    return found.size;
  } catch (const std::exception&) {
    return -1;
  }
}

#pragma GCC visibility pop
