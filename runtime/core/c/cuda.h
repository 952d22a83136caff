// A C library's use of the CUDA driver, which it opens only when a call first needs a GPU.
#pragma once

#include <mutex>

#include "../gpu.h"
#include "tables.h"

namespace ss::cuda {

// Whoever uses the driver holds this. A call does so while it launches, but not while it waits.
std::recursive_mutex& lock();

// These take the lock themselves. Memory is ordered by the stream, and is null if there is none.
void* allocate(int ordinal, size_t bytes, void* stream);
void release(int ordinal, void* memory, void* stream) noexcept;
void copy_in(int ordinal, void* into, const void* from, size_t bytes, void* stream);

// Gives the library's code for a GPU, or throws a `Failure` at `where`.
const ss_gpu& code_for(int ordinal, const char* where);

// Launches the kernels that a library holds for one function.
class StoredKernels final : public Gpu {
 public:
  StoredKernels(const ss_code& code, int ordinal, const ss_gpu& served, const char* where);

  bool is_tf32(int64_t kernel) override { return code_.kernels[kernel].is_tf32; }

 private:
  std::optional<Image> image(int64_t kernel) override;
  void unlocked(const std::function<void()>& wait) override;

  const ss_code& code_;
  const ss_gpu& served_;
  const char* const where_;
  const unsigned shared_bytes_;
};

}  // namespace ss::cuda
