// Launches one function's kernels on one GPU, through the driver.
#pragma once

#include <optional>

#include "driver.h"
#include "launcher.h"

namespace ss {

class Gpu final : public Launcher {
 public:
  // `kernels` is a `Kernels` from `cuda.py`.
  Gpu(Driver& driver, int ordinal, nb::object kernels, nb::object fail);

  int workers() const override { return multiprocessors_; }
  void* enter() override;
  void leave() noexcept override;
  bool offers(int64_t kernel) override;
  void launch(int64_t kernel, std::vector<int64_t> arguments, int64_t programs, void* stream) override;
  void read(void* into, const void* address, int64_t bytes, void* stream) override;
  void* exchange(void* stream) override;
  void clear(void* address, int64_t bytes, void* stream) override;
  // Between two places on the device, during a call.
  void copy(uint64_t into, uint64_t address, size_t bytes);

 private:
  struct Loaded {
    CUfunc_st* function;
    unsigned threads, shared_bytes;
    size_t parameters;
  };

  // A kernel is loaded at its first use. Nothing, if this GPU has no code for it.
  const std::optional<Loaded>& loaded(int64_t kernel);
  CUstream_st* stream() const;

  Driver& driver_;
  const int ordinal_, multiprocessors_;
  CUctx_st* const context_;
  const nb::object kernels_, stream_, allows_tf32_;
  int64_t *status_, number_;
  std::map<int64_t, std::optional<Loaded>> loaded_;
  std::map<int64_t, bool> is_tf32_;
};

}  // namespace ss
