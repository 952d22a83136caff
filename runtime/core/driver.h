// The CUDA driver, and the status records through which kernels report a failed value check.
//
// None of this is safe to use from two threads at once. Python holds the GIL around it, and the C library a lock.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "abi.h"
#include "driver_api.h"

// Calls the driver, and throws unless it succeeds.
#define SS_CUDA(driver, name, ...) (driver).check(#name, (driver).api.name(__VA_ARGS__))

namespace ss {

// Throws the error of one of a function's checks, given the values for its message.
using Failer = std::function<void(int64_t site, const int64_t* values, int64_t count)>;

class Driver {
 public:
  // A driver is never closed, as kernels and CUDA graphs may outlive the functions that launched them.
  static Driver& open(const std::string& path);
  // Raises the error of a check that has failed on a GPU, once. It never waits.
  static void raise_failed_check() {
    for (Driver* driver : opened()) driver->poll();
  }
  // Waits for every GPU that has been used, and then does the same. `unlocked` lets other threads run during a wait.
  static void synchronize(void (*unlocked)(const std::function<void()>& wait));

  void check(const char* name, int status) const;
  // The latest CUDA version that it supports, as 1000 * major + 10 * minor.
  int version() const;
  int attribute(int ordinal, int which) const;
  // The compute capability, such as 90 for sm_90.
  int capability(int ordinal) const { return attribute(ordinal, cu::kMajor) * 10 + attribute(ordinal, cu::kMinor); }
  // The primary context, which is the one that PyTorch uses.
  CUctx_st* context(int ordinal);
  // These two need that context to be current.
  int64_t* status_record(int ordinal);
  void* exchange(int ordinal, CUstream_st* stream);
  // Gives the number by which a function's kernels name `fail` in the status record.
  int64_t enrol(Failer fail);

  cu::Api api;

 private:
  explicit Driver(const std::string& path);
  static std::vector<Driver*>& opened();
  void poll();

  std::string path_;
  std::map<int, CUctx_st*> contexts_;
  // Each GPU has its own, because atomics on pinned memory are not atomic between devices.
  std::map<int, int64_t*> records_;
  std::map<std::pair<int, CUstream_st*>, void*> exchanges_;
  std::vector<Failer> failers_;
};

// Makes a GPU's context current, and allows the calls that a capture of a CUDA graph would otherwise refuse.
class SetUpScope {
 public:
  SetUpScope(Driver& driver, int ordinal);
  SetUpScope(const SetUpScope&) = delete;
  ~SetUpScope();

 private:
  Driver& driver_;
  int capture_mode_ = cu::kRelaxedCapture;
};

}  // namespace ss
