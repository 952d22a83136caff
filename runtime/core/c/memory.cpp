#include "memory.h"

#include "cuda.h"
#include "values.h"
#include "wording.h"

namespace ss {
namespace {

constexpr size_t kTensorAlignment = 64;

// One block from `malloc` holds this, then the shape and the strides, and then the elements if their memory is plain.
struct Owned {
  DLManagedTensor managed;
  Memory memory;
  size_t bytes;
};

void delete_owned(DLManagedTensor* managed) {
  Owned* owned = static_cast<Owned*>(managed->manager_ctx);
  void* data = managed->dl_tensor.data;
  if (data && !owned->memory.is_plain()) owned->memory.release(data, owned->bytes);
  std::free(owned);
}

}  // namespace

Memory::Memory(const ss_context& context, DLDevice device)
    : allocator_(context.allocator), device_(device), stream_(context.stream) {
  if (!allocator_.allocate != !allocator_.release) {
    throw Failure(SS_MEMORY_ERROR, "an allocator needs both `allocate` and `release`");
  }
}

void* Memory::allocate(size_t bytes) const {
  bytes = std::max<size_t>(bytes, 1);
  void* memory = allocator_.allocate ? allocator_.allocate(allocator_.user, device_, bytes, stream_)
                 : is_plain()        ? std::malloc(bytes)
                                     : cuda::allocate(device_.device_id, bytes, stream_);
  if (!memory) throw std::bad_alloc();
  return memory;
}

void Memory::release(void* memory, size_t bytes) const noexcept {
  if (allocator_.release)
    return allocator_.release(allocator_.user, device_, memory, std::max<size_t>(bytes, 1), stream_);
  is_plain() ? std::free(memory) : cuda::release(device_.device_id, memory, stream_);
}

void Memory::copy_in(void* into, const void* from, size_t bytes) const {
  if (!bytes) return;
  if (device_.device_type == kDLCUDA) return cuda::copy_in(device_.device_id, into, from, bytes, stream_);
  std::memcpy(into, from, bytes);
}

Memory::Tensor Memory::empty(DType dtype, const int64_t* shape, int rank) const {
  int64_t bytes = std::find(shape, shape + rank, 0) == shape + rank ? width_of(dtype) : 0;
  for (int i = 0; i < rank; i++) {
    if (shape[i] < 0 || __builtin_mul_overflow(bytes, shape[i], &bytes)) throw std::bad_alloc();
  }
  const size_t head = sizeof(Owned) + 2 * rank * sizeof(int64_t);
  char* block = static_cast<char*>(std::malloc(head + (is_plain() ? kTensorAlignment + bytes : 0)));
  if (!block) throw std::bad_alloc();
  int64_t *sizes = reinterpret_cast<int64_t*>(block + sizeof(Owned)), *strides = sizes + rank;
  uint64_t stride = 1;
  for (int i = rank - 1; i >= 0; i--) {
    sizes[i] = shape[i], strides[i] = stride;
    stride *= std::max<int64_t>(shape[i], 1);
  }
  const DLTensor described{nullptr, device_, rank, dlpack_dtype(dtype), sizes, strides, 0};
  Owned* owned = new (block) Owned{{described, block, delete_owned}, *this, static_cast<size_t>(bytes)};
  Tensor tensor(&owned->managed.dl_tensor);
  const size_t padding = -reinterpret_cast<uintptr_t>(block + head) % kTensorAlignment;
  tensor->data = is_plain() ? block + head + padding : allocate(bytes);
  return tensor;
}

}  // namespace ss

void ss_free_value(const ss_type* type, void* value) {
  if (!value) return;
  char* address = static_cast<char*>(value);
  if (type->kind == SS_KIND_TENSOR) {
    ss_free(ss::read_at<DLTensor*>(address));
  } else if (type->kind == SS_KIND_LIST) {
    const ss_list list = ss::read_at<ss_list>(address);
    const ss_type* element = type->members[0].type;
    for (int64_t i = 0; i < list.length; i++)
      ss_free_value(element, static_cast<char*>(list.items) + i * element->bytes);
    std::free(list.items);
  } else {
    for (size_t i = 0; i < type->member_count; i++)
      ss_free_value(type->members[i].type, address + type->members[i].offset);
  }
  std::memset(address, 0, type->bytes);
}
