// Runs the CUDA kernels' grids on the host. Blocks go last to first, so that a thread which relied
// on an earlier one of the same launch would read what is not there yet.
#include "spans.h"

bool only_last_block = false;

extern "C" const char* wkv(const Problem* p) {
  const auto launch = [p](auto kernel, int64_t blocks, int64_t threads) -> const char* {
    for (int64_t block = blocks - 1; block >= (only_last_block ? blocks - 1 : 0); --block) {
      for (int lane = 0; lane < kBlock; ++lane) {
        run_thread<decltype(kernel)>(*p, threads, block, lane);
      }
    }
    return nullptr;
  };
  return p->dtype == kFloat32 ? launch_all<float>(*p, launch) : launch_all<Bfloat16>(*p, launch);
}
