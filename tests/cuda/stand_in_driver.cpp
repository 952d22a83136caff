// A CUDA driver that hands every call to Python. It is compiled against the real `cuda.h`.
#include <cuda.h>

#include <cstdint>
#include <type_traits>

#include "driver_api.h"

// The launcher's own declarations must agree with the header's, where an enumeration counts as an `int`.
template <typename T>
struct Plain {
  using Type = std::conditional_t<std::is_enum_v<T>, int, T>;
};
template <typename T>
struct Plain<T*> {
  using Type = typename Plain<T>::Type*;
};
template <typename... Parameters>
auto plain(CUresult (*)(Parameters...)) -> int (*)(typename Plain<Parameters>::Type...);

#define SAME_TYPE(name, ...) static_assert(std::is_same_v<decltype(plain(&name)), decltype(ss::cu::Api::name)>);
SS_DRIVER_FUNCTIONS(SAME_TYPE)
#define SAME_VALUE(ours, theirs, value) static_assert(ss::cu::ours == theirs);
SS_DRIVER_CONSTANTS(SAME_VALUE)

extern "C" {
int (*hook)(const char* name, const uint64_t* arguments, int count);
}

template <typename... Arguments>
CUresult pass_on(const char* name, Arguments... arguments) {
  const uint64_t values[] = {(uint64_t)arguments..., 0};
  return static_cast<CUresult>(hook(name, values, sizeof...(arguments)));
}

#define PASS(...)                            \
  {                                          \
    return pass_on(__func__, ##__VA_ARGS__); \
  }

CUresult cuInit(unsigned flags) PASS(flags);
CUresult cuDriverGetVersion(int* version) PASS(version);
CUresult cuGetErrorName(CUresult status, const char** text) PASS(status, text);
CUresult cuDeviceGet(CUdevice* device, int ordinal) PASS(device, ordinal);
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) PASS(value, which, device);
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) PASS(context, device);
CUresult cuCtxPushCurrent(CUcontext context) PASS(context);
CUresult cuCtxPopCurrent(CUcontext* context) PASS(context);
CUresult cuCtxSynchronize() PASS();
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) PASS(mode);
CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned flags) PASS(memory, bytes, flags);
CUresult cuMemAlloc(CUdeviceptr* memory, size_t bytes) PASS(memory, bytes);
CUresult cuMemsetD8Async(CUdeviceptr memory, unsigned char x, size_t bytes, CUstream s) PASS(memory, x, bytes, s);
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) PASS(stream, status);
CUresult cuModuleLoadData(CUmodule* module, const void* image) PASS(module, image);
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) PASS(function, module, name);
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) PASS(function, which, value);
CUresult cuMemcpyDtoHAsync(void* into, CUdeviceptr from, size_t bytes, CUstream s) PASS(into, from, bytes, s);
CUresult cuMemcpyDtoDAsync(CUdeviceptr into, CUdeviceptr from, size_t bytes, CUstream s) PASS(into, from, bytes, s);
CUresult cuStreamSynchronize(CUstream stream) PASS(stream);
CUresult cuLaunchKernel(CUfunction function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                        unsigned bz, unsigned shared, CUstream stream, void** parameters, void** extra)
    PASS(function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra);
CUresult cuMemAllocAsync(CUdeviceptr* memory, size_t bytes, CUstream stream) PASS(memory, bytes, stream);
CUresult cuMemFreeAsync(CUdeviceptr memory, CUstream stream) PASS(memory, stream);
CUresult cuMemcpyHtoDAsync(CUdeviceptr into, const void* from, size_t bytes, CUstream s) PASS(into, from, bytes, s);
