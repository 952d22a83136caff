// The memory of the tensors that a library makes.
#pragma once

#include <memory>

#include "../dtypes.h"
#include "tables.h"

namespace ss {

// Memory on one device, from the caller's allocator if it has one.
class Memory {
 public:
  Memory(const ss_context& context, DLDevice device);

  // Throws `std::bad_alloc` if there is none.
  void* allocate(size_t bytes) const;
  void release(void* memory, size_t bytes) const noexcept;
  // Copies from the CPU's memory to this.
  void copy_in(void* into, const void* from, size_t bytes) const;

  struct Free {
    void operator()(DLTensor* tensor) const { ss_free(tensor); }
  };
  using Tensor = std::unique_ptr<DLTensor, Free>;
  // Makes a contiguous tensor, which is the start of a `DLManagedTensor`.
  Tensor empty(DType dtype, const int64_t* shape, int rank) const;

  // Whether this is the CPU's memory, from `malloc`.
  bool is_plain() const { return device_.device_type == kDLCPU && !allocator_.allocate; }

 private:
  ss_allocator allocator_;
  DLDevice device_;
  void* stream_;
};

}  // namespace ss
