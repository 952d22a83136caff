#include "driver.h"

#include <dlfcn.h>

#include <algorithm>
#include <stdexcept>

namespace ss {

std::vector<Driver*>& Driver::opened() {
  static std::vector<Driver*>* drivers = new std::vector<Driver*>();
  return *drivers;
}

Driver& Driver::open(const std::string& path) {
  for (Driver* driver : opened()) {
    if (driver->path_ == path) return *driver;
  }
  return *opened().emplace_back(new Driver(path));
}

Driver::Driver(const std::string& path) : path_(path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(std::string("cannot open the CUDA driver: ") + dlerror());
#define SS_RESOLVE(name, ...)                                             \
  api.name = reinterpret_cast<decltype(api.name)>(dlsym(library, #name)); \
  if (!api.name) throw std::runtime_error("the CUDA driver is too old: it has no " #name);
  SS_DRIVER_FUNCTIONS(SS_RESOLVE)
#undef SS_RESOLVE
  SS_CUDA(*this, cuInit, 0);
}

void Driver::check(const char* name, int status) const {
  if (status == 0) return;
  const char* text = nullptr;
  if (api.cuGetErrorName(status, &text) != 0 || !text) text = "an unknown error";
  throw std::runtime_error(std::string("the CUDA driver's ") + name + " failed with " + text + " (" +
                           std::to_string(status) + ")");
}

int Driver::version() const {
  int number;
  SS_CUDA(*this, cuDriverGetVersion, &number);
  return number;
}

int Driver::attribute(int ordinal, int which) const {
  int device, value;
  SS_CUDA(*this, cuDeviceGet, &device, ordinal);
  SS_CUDA(*this, cuDeviceGetAttribute, &value, which, device);
  return value;
}

CUctx_st* Driver::context(int ordinal) {
  if (!contexts_.count(ordinal)) {
    int device;
    CUctx_st* context;
    SS_CUDA(*this, cuDeviceGet, &device, ordinal);
    SS_CUDA(*this, cuDevicePrimaryCtxRetain, &context, device);
    contexts_[ordinal] = context;
  }
  return contexts_[ordinal];
}

// Pinned memory has the same address on the host and on the GPU.
int64_t* Driver::status_record(int ordinal) {
  if (!records_.count(ordinal)) {
    void* memory;
    SS_CUDA(*this, cuMemHostAlloc, &memory, kStatusSlots * sizeof(int64_t), cu::kPortable | cu::kDeviceMap);
    std::fill_n(records_[ordinal] = static_cast<int64_t*>(memory), kStatusSlots, 0);
  }
  return records_[ordinal];
}

// A stream's kernels run in turn, so they can all use the same memory. It lives for ever, so it is not PyTorch's,
// whose pools for CUDA graphs allow no such thing.
void* Driver::exchange(int ordinal, CUstream_st* stream) {
  void*& memory = exchanges_[{ordinal, stream}];
  if (!memory) {
    const SetUpScope scope(*this, ordinal);
    unsigned long long address;
    if (api.cuMemAlloc_v2(&address, kCounterBytes + kExchangeBytes) != 0) return nullptr;  // PyTorch may have room.
    SS_CUDA(*this, cuMemsetD8Async, address, 0, kCounterBytes, stream);
    memory = reinterpret_cast<void*>(address);
  }
  return memory;
}

int64_t Driver::enrol(Failer fail) {
  failers_.push_back(std::move(fail));
  return failers_.size() - 1;
}

// A kernel takes the record by turning its first slot from 0 to -1, and writes that slot last.
void Driver::poll() {
  for (const auto& [ordinal, status] : records_) {
    const int64_t site = __atomic_load_n(status, __ATOMIC_ACQUIRE);
    if (site <= 0) continue;
    int64_t record[kStatusSlots];
    std::copy_n(status, kStatusSlots, record);
    __atomic_store_n(status, 0, __ATOMIC_RELEASE);
    const Failer fail = failers_.at(record[1]);
    fail(site - 1, record + 2, kStatusSlots - 2);
  }
}

void Driver::synchronize(void (*unlocked)(const std::function<void()>& wait)) {
  // These are copies, because other threads run during a wait.
  for (Driver* driver : std::vector(opened())) {
    for (const auto& used : std::map(driver->contexts_)) {
      const SetUpScope scope(*driver, used.first);
      unlocked([&] { driver->check("cuCtxSynchronize", driver->api.cuCtxSynchronize()); });
    }
  }
  raise_failed_check();
}

SetUpScope::SetUpScope(Driver& driver, int ordinal) : driver_(driver) {
  SS_CUDA(driver, cuCtxPushCurrent_v2, driver.context(ordinal));
  if (const int status = driver.api.cuThreadExchangeStreamCaptureMode(&capture_mode_)) {
    driver.api.cuCtxPopCurrent_v2(nullptr);
    driver.check("cuThreadExchangeStreamCaptureMode", status);
  }
}

// These undo what has just succeeded, and an error could not be thrown from here.
SetUpScope::~SetUpScope() {
  driver_.api.cuThreadExchangeStreamCaptureMode(&capture_mode_);
  driver_.api.cuCtxPopCurrent_v2(nullptr);
}

}  // namespace ss
