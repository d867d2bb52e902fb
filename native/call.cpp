#include "call.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <thread>
#include <utility>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace tangents {

Gemm<float>* sgemm = nullptr;
Gemm<double>* dgemm = nullptr;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

void ask_for_large_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t page = std::size_t{1} << 21U;
  if (std::align(page, page, data, bytes)) madvise(data, bytes / page * page, MADV_HUGEPAGE);
#endif
}

namespace {

// Items that any thread may claim. A helper may start after the call has returned, and then finds
// none left. So helpers share the ownership of this.
struct Job {
  Index count;
  void (*run)(const void*, Index);
  const void* item;
  std::atomic<Index> claimed{0}, finished{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error;

  void work() {
    for (Index i = claimed++; i < count; i = claimed++) {
      try {
        run(item, i);
      } catch (...) {
        if (!failed.exchange(true)) error = std::current_exception();
      }
      ++finished;
    }
  }
};

void help(void* argument) {
  const std::unique_ptr<std::shared_ptr<Job>> job(static_cast<std::shared_ptr<Job>*>(argument));
  (*job)->work();
}

}  // namespace

// The caller may itself be a thread of the pool, and every other one may be a caller too. So it
// never waits for a helper to start. It works until no item is left, and then waits only for those
// that are already running.
void Threads::share(Index count, void (*run)(const void*, Index), const void* item) const {
  const auto job = std::make_shared<Job>();
  job->count = count;
  job->run = run;
  job->item = item;
  for (Index i = 1; i < std::min(count, count_); ++i) {
    host_->schedule(help, new std::shared_ptr<Job>(job));
  }
  job->work();
  while (job->finished < count) std::this_thread::yield();
  if (job->error) std::rethrow_exception(job->error);
}

Index Members::own_index(Index member) const {
  Index index = 0, step = 1;
  for (Index axis = depth - 1; axis >= 0; --axis) {
    if (own_batch[axis] != 1) index += step * (member % whole_batch[axis]);
    step *= own_batch[axis];
    member /= whole_batch[axis];
  }
  return index;
}

Call::Call(Host& host, std::vector<Buffer> operands, std::vector<Buffer> results)
    : host_(host),
      operands_(std::move(operands)),
      results_(std::move(results)),
      wanted_(static_cast<std::uint64_t>(host.option("wanted"))),
      depth_(host.option("depth")) {
  require(!operands_.empty() && !results_.empty(), "a kernel needs an operand and a result");
  require(0 <= depth_ && depth_ <= results_[0].rank, "a result lacks the axes of the batch");
  for (Index axis = 0; axis < depth_; ++axis) members_ *= results_[0].sizes[axis];
  sizes_.fill(-1);
  std::iota(&sizes_['0'], &sizes_['9'] + 1, 0);
}

Members Call::checked(const Buffer& buffer, Type type, std::string_view axes, Index depth) {
  require(buffer.type == type, "an array has the wrong dtype");
  require(buffer.rank == depth + static_cast<Index>(axes.size()), "an array has the wrong rank");
  Members found;
  found.data = buffer.data;
  found.depth = depth;
  found.own_batch = buffer.sizes;
  found.whole_batch = results_[0].sizes;
  for (Index axis = 0; axis < depth; ++axis) {
    const bool differs = buffer.sizes[axis] != found.whole_batch[axis];
    require(!differs || buffer.sizes[axis] == 1, "an array has the wrong batch shape");
    found.is_broadcast |= differs;
  }
  const std::int64_t* own = buffer.sizes + depth;
  for (std::size_t axis = 0; axis < axes.size(); ++axis) {
    Index& size = sizes_.at(static_cast<std::size_t>(axes[axis]));
    require(size < 0 || size == own[axis], "the sizes of the arrays disagree");
    size = own[axis];
    (axis == 0 && axes.size() > 1 ? found.rows : found.columns) *= size;
  }
  return found;
}

Members Call::operand(Type type, std::string_view axes) {
  return checked(operands_.at(next_operand_++), type, axes, depth_);
}

Members Call::table(Type type, std::string_view axes) {
  return checked(operands_.at(next_operand_++), type, axes, 0);
}

Members Call::result(Type type, std::string_view axes) {
  const bool is_wanted = (std::exchange(wanted_, wanted_ >> 1U) & 1U) != 0;
  Members found = is_wanted ? checked(results_.at(next_result_++), type, axes, depth_) : Members{};
  require(!found.is_broadcast, "the results have different batch shapes");
  found.is_result = true;
  const Index entry = type == Type::boolean ? 1 : type == Type::float64 ? 8 : 4;
  if (is_wanted) ask_for_large_pages(found.data, found.start(members_) * entry);
  return found;
}

}  // namespace tangents
