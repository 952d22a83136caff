// Launches one function's kernels on one GPU, through the driver. A subclass supplies their code.
#pragma once

#include <optional>

#include "driver.h"
#include "launcher.h"

namespace ss {

// A kernel's code for one GPU.
struct Image {
  std::string content;  // a cubin, or PTX
  unsigned threads, shared_bytes;
  size_t parameters;
};

class Gpu : public Launcher {
 public:
  Gpu(Driver& driver, int ordinal, Failer fail);

  int workers() const override { return multiprocessors_; }
  void enter() override;
  void leave() noexcept override;
  bool offers(int64_t kernel) override;
  void launch(int64_t kernel, std::vector<int64_t> arguments, int64_t programs, void* stream) override;
  void read(void* into, const void* address, int64_t bytes, void* stream) override;
  void* exchange(void* stream) override;
  void clear(void* address, int64_t bytes, void* stream) override;
  // Copies from one place on the device to another, during a call.
  void copy(uint64_t into, uint64_t address, size_t bytes, void* stream);

 protected:
  // Gives nothing if this GPU has no code for the kernel.
  virtual std::optional<Image> image(int64_t kernel) = 0;
  // Calls `wait`, and lets other threads use the driver meanwhile.
  virtual void unlocked(const std::function<void()>& wait) = 0;

 private:
  struct Loaded {
    CUfunc_st* function;
    unsigned threads, shared_bytes;
    size_t parameters;
  };

  // A kernel is loaded at its first use.
  const std::optional<Loaded>& loaded(int64_t kernel);

  Driver& driver_;
  const int ordinal_, multiprocessors_;
  CUctx_st* const context_;
  int64_t *status_, number_;
  std::map<int64_t, std::optional<Loaded>> loaded_;
};

}  // namespace ss
