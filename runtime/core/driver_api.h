// The part of `cuda.h` that the launcher uses, so that building it needs no CUDA toolkit. A test compares the two.
#pragma once

#include <cstddef>

struct CUctx_st;
struct CUmod_st;
struct CUfunc_st;
struct CUstream_st;

namespace ss::cu {

// X(name, parameters...). All return a status, which is 0 for success. Enumerations are passed as `int`.
#define SS_DRIVER_FUNCTIONS(X)                                                                                      \
  X(cuInit, unsigned)                                                                                               \
  X(cuDriverGetVersion, int*)                                                                                       \
  X(cuGetErrorName, int, const char**)                                                                              \
  X(cuDeviceGet, int*, int)                                                                                         \
  X(cuDeviceGetAttribute, int*, int, int)                                                                           \
  X(cuDevicePrimaryCtxRetain, CUctx_st**, int)                                                                      \
  X(cuCtxPushCurrent_v2, CUctx_st*)                                                                                 \
  X(cuCtxPopCurrent_v2, CUctx_st**)                                                                                 \
  X(cuCtxSynchronize, void)                                                                                         \
  X(cuThreadExchangeStreamCaptureMode, int*)                                                                        \
  X(cuMemHostAlloc, void**, size_t, unsigned)                                                                       \
  X(cuMemAlloc_v2, unsigned long long*, size_t)                                                                     \
  X(cuMemAllocAsync, unsigned long long*, size_t, CUstream_st*)                                                     \
  X(cuMemFreeAsync, unsigned long long, CUstream_st*)                                                               \
  X(cuMemcpyHtoDAsync_v2, unsigned long long, const void*, size_t, CUstream_st*)                                    \
  X(cuMemsetD8Async, unsigned long long, unsigned char, size_t, CUstream_st*)                                       \
  X(cuStreamIsCapturing, CUstream_st*, int*)                                                                        \
  X(cuModuleLoadData, CUmod_st**, const void*)                                                                      \
  X(cuModuleGetFunction, CUfunc_st**, CUmod_st*, const char*)                                                       \
  X(cuFuncSetAttribute, CUfunc_st*, int, int)                                                                       \
  X(cuLaunchKernel, CUfunc_st*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream_st*, \
    void**, void**)                                                                                                 \
  X(cuMemcpyDtoHAsync_v2, void*, unsigned long long, size_t, CUstream_st*)                                          \
  X(cuMemcpyDtoDAsync_v2, unsigned long long, unsigned long long, size_t, CUstream_st*)                             \
  X(cuStreamSynchronize, CUstream_st*)

// X(our name, the name in `cuda.h`, value)
#define SS_DRIVER_CONSTANTS(X)                                                   \
  X(kMultiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)              \
  X(kMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                    \
  X(kMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                    \
  X(kMostSharedBytes, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97) \
  X(kDynamicSharedBytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)     \
  X(kPortable, CU_MEMHOSTALLOC_PORTABLE, 1)                                      \
  X(kDeviceMap, CU_MEMHOSTALLOC_DEVICEMAP, 2)                                    \
  X(kRelaxedCapture, CU_STREAM_CAPTURE_MODE_RELAXED, 2)

#define SS_DECLARE(ours, theirs, value) constexpr int ours = value;
SS_DRIVER_CONSTANTS(SS_DECLARE)
#undef SS_DECLARE

struct Api {
#define SS_DECLARE(name, ...) int (*name)(__VA_ARGS__);
  SS_DRIVER_FUNCTIONS(SS_DECLARE)
#undef SS_DECLARE
};

}  // namespace ss::cu
