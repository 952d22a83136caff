// This part is the same in the header of every ShapeScript library.
#ifndef SHAPESCRIPT_INTERFACE_1
#define SHAPESCRIPT_INTERFACE_1

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__has_include) && !defined(SHAPESCRIPT_OWN_DLPACK)
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif
#endif

// Without DLPack's own header, these stand in for it. If you have that under another path, include it first.
#ifndef DLPACK_DLPACK_H_
typedef enum { kDLCPU = 1, kDLCUDA = 2, kDLCUDAHost = 3 } DLDeviceType;
typedef struct {
  DLDeviceType device_type;
  int32_t device_id;
} DLDevice;
typedef struct {
  uint8_t code, bits;
  uint16_t lanes;
} DLDataType;
typedef struct {
  void* data;
  DLDevice device;
  int32_t ndim;
  DLDataType dtype;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} DLTensor;
typedef struct DLManagedTensor {
  DLTensor dl_tensor;
  void* manager_ctx;
  void (*deleter)(struct DLManagedTensor* self);
} DLManagedTensor;
#endif

// Each error but the last two stands for the Python exception of that name.
typedef enum {
  SS_OK,
  SS_SHAPE_ERROR,
  SS_DTYPE_ERROR,
  SS_DEVICE_ERROR,
  SS_DOMAIN_ERROR,
  SS_ARTIFACT_ERROR,  // The library has no code for this call, or a file of weights is damaged.
  SS_MEMORY_ERROR,
  SS_SYSTEM_ERROR  // A file cannot be read, or the CUDA driver has failed.
} ss_status;

// A dtype is DLPack's code for its kind, times 256, plus its number of bits.
typedef enum {
  SS_F64 = 0x240,
  SS_F32 = 0x220,
  SS_F16 = 0x210,
  SS_BF16 = 0x410,
  SS_I64 = 0x040,
  SS_I32 = 0x020,
  SS_I16 = 0x010,
  SS_I8 = 0x008,
  SS_U8 = 0x108,
  SS_BOOL = 0x608
} ss_dtype;

// Where the memory of results, weights and intermediates comes from.
typedef struct {
  // Gives memory that is aligned as `malloc` or `cudaMalloc` aligns it, or NULL. It is never asked for 0 bytes.
  void* (*allocate)(void* user, DLDevice device, size_t bytes, void* stream);
  // Kernels on `stream` may still be using a GPU's memory, so only later work on that stream may have it next.
  void (*release)(void* user, DLDevice device, void* memory, size_t bytes, void* stream);
  void* user;
} ss_allocator;

// The settings of a call. All zeros, or a NULL context, give the defaults. Threads may share one.
typedef struct {
  int threads;             // for CPU kernels. 0 is as many as OpenMP would use.
  ss_allocator allocator;  // Set both of its functions, or neither.
  void* stream;            // a `cudaStream_t`, which must outlive the tensors that are made on it
  bool allows_tf32;        // whether a GPU may round the operands of f32 products
  uint64_t seed;           // Each call of a function that draws random numbers moves it on.
} ss_context;

// Describes contiguous memory on the CPU. Neither `data` nor `shape` is copied.
static inline DLTensor ss_tensor(ss_dtype dtype, int ndim, int64_t* shape, void* data) {
  DLTensor tensor = {data, {kDLCPU, 0}, ndim, {(uint8_t)(dtype >> 8), (uint8_t)(dtype & 255), 1}, shape, NULL, 0};
  return tensor;
}

// Frees a tensor that a library has made. Each is the start of a `DLManagedTensor`. NULL is allowed.
static inline void ss_free(DLTensor* tensor) {
  if (tensor) ((DLManagedTensor*)tensor)->deleter((DLManagedTensor*)tensor);
}

#endif
