// What runs a function's CUDA kernels: a GPU, Triton's interpreter, or a recorder that only lists them.
#pragma once

#include <cstring>
#include <vector>

#include "tensors.h"

namespace ss {

class Launcher {
 public:
  virtual ~Launcher() = default;

  virtual int workers() const = 0;
  // These stand around a call. `enter` gives the stream that it runs on.
  virtual void* enter() { return nullptr; }
  virtual void leave() noexcept {}
  virtual bool offers(int64_t kernel) = 0;
  // The launcher adds the last two arguments: the status record, and its own number for that.
  virtual void launch(int64_t kernel, std::vector<int64_t> arguments, int64_t programs, void* stream) = 0;
  // Waits for the kernels before it, and raises the error of a check that has failed in them.
  virtual void read(void* into, const void* address, int64_t bytes, void* stream) = 0;
  // The stream's own memory for the `exchange` service. Without any, the call allocates and clears some.
  virtual void* exchange(void*) { return nullptr; }
  virtual void clear(void* address, int64_t bytes, void* stream) = 0;
  // Raises the error of a failed check, if that takes no waiting.
  virtual void settle() {}
};

// Wraps an `Interpreter` from `interpreter.py`.
class InterpretedLauncher : public Launcher {
 public:
  explicit InterpretedLauncher(nb::object interpreter) : interpreter_(std::move(interpreter)) {}

  int workers() const override { return nb::cast<int>(interpreter_.attr("workers")); }
  bool offers(int64_t kernel) override { return nb::cast<bool>(interpreter_.attr("offers")(kernel)); }
  void launch(int64_t kernel, std::vector<int64_t> arguments, int64_t programs, void*) override {
    interpreter_.attr("launch")(kernel, to_list(arguments.data(), arguments.size()), programs);
  }
  void read(void* into, const void* address, int64_t bytes, void*) override {
    settle();
    std::memcpy(into, address, bytes);
  }
  void clear(void* address, int64_t bytes, void*) override { std::memset(address, 0, bytes); }
  void settle() override { interpreter_.attr("settle")(); }

 protected:
  nb::object interpreter_;
};

// Wraps a `Recorder` from `dry_run.py`, whose tensors have no memory.
class DryLauncher final : public InterpretedLauncher {
 public:
  using InterpretedLauncher::InterpretedLauncher;

  void read(void* into, const void*, int64_t bytes, void*) override {
    const int64_t bits = nb::cast<int64_t>(interpreter_.attr("read")());
    std::memcpy(into, &bits, bytes);
  }
  void* exchange(void*) override { return reinterpret_cast<void*>(kNowhere); }
  void settle() override {}
};

}  // namespace ss
