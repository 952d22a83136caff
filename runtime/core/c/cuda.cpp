#include "cuda.h"

#include "wording.h"

namespace ss::cuda {
namespace {

constexpr int kOutOfMemory = 2;

Driver& driver() { return Driver::open("libcuda.so.1"); }

void without_lock(const std::function<void()>& wait) {
  lock().unlock();
  const std::unique_ptr<std::recursive_mutex, void (*)(std::recursive_mutex*)> relock(
      &lock(), [](std::recursive_mutex* held) { held->lock(); });
  wait();
}

}  // namespace

std::recursive_mutex& lock() {
  static std::recursive_mutex instance;
  return instance;
}

void* allocate(int ordinal, size_t bytes, void* stream) {
  const std::lock_guard guard(lock());
  const SetUpScope scope(driver(), ordinal);
  unsigned long long address;
  const int status = driver().api.cuMemAllocAsync(&address, bytes, static_cast<CUstream_st*>(stream));
  if (status == kOutOfMemory) return nullptr;
  driver().check("cuMemAllocAsync", status);
  return reinterpret_cast<void*>(address);
}

// This can fail only once the context is lost, along with its memory. The next call reports that.
void release(int ordinal, void* memory, void* stream) noexcept try {
  const std::lock_guard guard(lock());
  const SetUpScope scope(driver(), ordinal);
  driver().api.cuMemFreeAsync(reinterpret_cast<uintptr_t>(memory), static_cast<CUstream_st*>(stream));
} catch (const std::exception&) {
}

// The driver copies pageable memory to a buffer of its own before it returns, so `from` need not last.
void copy_in(int ordinal, void* into, const void* from, size_t bytes, void* stream) {
  const std::lock_guard guard(lock());
  const SetUpScope scope(driver(), ordinal);
  SS_CUDA(driver(), cuMemcpyHtoDAsync_v2, reinterpret_cast<uintptr_t>(into), from, bytes,
          static_cast<CUstream_st*>(stream));
}

const ss_gpu& code_for(int ordinal, const char* where) {
  const int capability = driver().capability(ordinal);
  const ss_gpu* served = ss_this_library.gpus;
  while (served + 1 != ss_this_library.gpus + ss_this_library.gpu_count && served[1].capability <= capability) served++;
  if (served->image >= 0) return *served;
  throw Failure(SS_DEVICE_ERROR, where,
                "this GPU is sm_" + std::to_string(capability) + ", and " + served->architecture);
}

StoredKernels::StoredKernels(const ss_code& code, int ordinal, const ss_gpu& served, const char* where)
    : Gpu(driver(), ordinal,
          [&code](int64_t site, const int64_t* values, int64_t) { fail_check(code.sites[site], values); }),
      code_(code),
      served_(served),
      where_(where),
      shared_bytes_(driver().attribute(ordinal, cu::kMostSharedBytes)) {}

std::optional<Image> StoredKernels::image(int64_t number) {
  const ss_kernel& kernel = code_.kernels[number];
  const ss_image& image = kernel.images[served_.image];
  if (!image.content || (kernel.is_split && !served_.has_fast_tensor_cores)) return std::nullopt;
  if (kernel.is_optional && image.shared_bytes > shared_bytes_) return std::nullopt;
  if (const int version = driver().version(); image.driver > version) {
    const std::string shown = std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
    throw Failure(SS_DEVICE_ERROR, where_, image.requirement + (", and this one is for CUDA " + shown));
  }
  return Image{{image.content, image.content_end}, image.threads, image.shared_bytes, kernel.parameter_count};
}

void StoredKernels::unlocked(const std::function<void()>& wait) { without_lock(wait); }

}  // namespace ss::cuda

ss_status ss_synchronize() {
  return ss::reporting([] {
    const std::lock_guard guard(ss::cuda::lock());
    ss::Driver::synchronize(ss::cuda::without_lock);
  });
}
