#include "kernel.h"

namespace tangents::TANGENTS_VECTORS {

void run(std::string_view kernel, Call& call) {
  for (const auto family :
       {run_dense, run_gaussian, run_low_rank, run_sparse, run_bands, run_toeplitz, run_recurrences,
        run_likelihood, run_smoother, run_posterior}) {
    if (family(kernel, call)) return;
  }
  require(false, "there is no such kernel, so the library is older than the package");
}

}  // namespace tangents::TANGENTS_VECTORS
