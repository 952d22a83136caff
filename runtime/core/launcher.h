// What runs a function's CUDA kernels: a GPU, Triton's interpreter, or a recorder that only lists them.
#pragma once

#include <cstdint>
#include <vector>

namespace ss {

class Launcher {
 public:
  virtual ~Launcher() = default;

  // The number of multiprocessors.
  virtual int workers() const = 0;
  // A call begins with `enter` and ends with `leave`.
  virtual void enter() {}
  virtual void leave() noexcept {}
  // Whether a kernel rounds the operands of its products to tf32, which the caller must have allowed.
  virtual bool is_tf32(int64_t) { return false; }
  // Whether there is code for a kernel on this device.
  virtual bool offers(int64_t kernel) = 0;
  // The launcher adds the last two arguments: the status record, and the number by which that names this function.
  virtual void launch(int64_t kernel, std::vector<int64_t> arguments, int64_t programs, void* stream) = 0;
  // Waits for the kernels that have been launched, and raises the error of a check that has failed in them.
  virtual void read(void* into, const void* address, int64_t bytes, void* stream) = 0;
  // The stream's own memory for the `exchange` service. If this is null, the call allocates and clears some.
  virtual void* exchange(void*) { return nullptr; }
  virtual void clear(void* address, int64_t bytes, void* stream) = 0;
  // Raises the error of a failed check, if that takes no waiting.
  virtual void settle() {}
};

}  // namespace ss
