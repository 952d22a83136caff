#include "gpu.h"

#include <stdexcept>

namespace ss {
namespace {

constexpr unsigned kSharedBytesWithoutAsking = 48 << 10;
constexpr int kScratchFromEnd = 5;  // where `scratch` stands among a kernel's arguments

}  // namespace

Gpu::Gpu(Driver& driver, int ordinal, Failer fail)
    : driver_(driver),
      ordinal_(ordinal),
      multiprocessors_(driver.attribute(ordinal, cu::kMultiprocessors)),
      context_(driver.context(ordinal)) {
  const SetUpScope scope(driver, ordinal);
  status_ = driver.status_record(ordinal);
  number_ = driver.enrol(std::move(fail));
}

void Gpu::enter() { SS_CUDA(driver_, cuCtxPushCurrent_v2, context_); }

// This can fail only once the context is lost, which the next call reports.
void Gpu::leave() noexcept { driver_.api.cuCtxPopCurrent_v2(nullptr); }

const std::optional<Gpu::Loaded>& Gpu::loaded(int64_t kernel) {
  if (const auto found = loaded_.find(kernel); found != loaded_.end()) return found->second;
  const std::optional<Image> code = image(kernel);
  if (!code) return loaded_[kernel];
  Loaded result{nullptr, code->threads, code->shared_bytes, code->parameters};
  const SetUpScope scope(driver_, ordinal_);
  CUmod_st* module;
  SS_CUDA(driver_, cuModuleLoadData, &module, code->content.c_str());  // It ends in a 0, as PTX must.
  SS_CUDA(driver_, cuModuleGetFunction, &result.function, module, "kernel");
  if (result.shared_bytes > kSharedBytesWithoutAsking) {
    SS_CUDA(driver_, cuFuncSetAttribute, result.function, cu::kDynamicSharedBytes, result.shared_bytes);
  }
  return loaded_[kernel] = result;
}

bool Gpu::offers(int64_t kernel) { return loaded(kernel).has_value(); }

void Gpu::launch(int64_t kernel, std::vector<int64_t> arguments, int64_t programs, void* stream) {
  const auto& code = loaded(kernel);
  arguments.insert(arguments.end(), {reinterpret_cast<int64_t>(status_), number_});
  if (!code || code->parameters != arguments.size())
    throw std::runtime_error("a kernel does not match its host program");
  // Triton ends every parameter list with memory for TMA descriptors, and with memory for its profiler.
  arguments.insert(arguments.end(), {arguments[arguments.size() - kScratchFromEnd], 0});
  std::vector<void*> addresses;
  addresses.reserve(arguments.size());
  for (int64_t& argument : arguments) addresses.push_back(&argument);
  SS_CUDA(driver_, cuLaunchKernel, code->function, programs, 1, 1, code->threads, 1, 1, code->shared_bytes,
          static_cast<CUstream_st*>(stream), addresses.data(), nullptr);
}

void Gpu::read(void* into, const void* address, int64_t bytes, void* stream) {
  unlocked([&] {
    SS_CUDA(driver_, cuMemcpyDtoHAsync_v2, into, reinterpret_cast<uintptr_t>(address), bytes,
            static_cast<CUstream_st*>(stream));
    SS_CUDA(driver_, cuStreamSynchronize, static_cast<CUstream_st*>(stream));
  });
  Driver::raise_failed_check();
}

// A CUDA graph may be replayed on any stream, so it cannot use that of the one that captures it.
void* Gpu::exchange(void* stream) {
  int is_capturing;
  SS_CUDA(driver_, cuStreamIsCapturing, static_cast<CUstream_st*>(stream), &is_capturing);
  return is_capturing ? nullptr : driver_.exchange(ordinal_, static_cast<CUstream_st*>(stream));
}

void Gpu::clear(void* address, int64_t bytes, void* stream) {
  SS_CUDA(driver_, cuMemsetD8Async, reinterpret_cast<uintptr_t>(address), 0, bytes, static_cast<CUstream_st*>(stream));
}

void Gpu::copy(uint64_t into, uint64_t address, size_t bytes, void* stream) {
  if (bytes) SS_CUDA(driver_, cuMemcpyDtoDAsync_v2, into, address, bytes, static_cast<CUstream_st*>(stream));
}

}  // namespace ss
