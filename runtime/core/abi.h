// The contract with compiled code. `abi.py` is its twin in Python.
#pragma once

#include <cstdint>

#include "dtypes.h"

namespace ss {

class Call;

// A service that fails does not return.
struct Services {
  // Memory for the product of `factors` bytes, until `release` or the end of the call.
  void* (*allocate)(Call*, const int64_t* factors, int64_t count);
  // Does nothing for memory that `allocate` did not give.
  void (*release)(Call*, void* memory);
  // Makes the tensor that is result `index`.
  void* (*result)(Call*, int64_t index, int64_t dtype, const int64_t* shape, int64_t rank);
  // Makes a number result `index`.
  void (*give)(Call*, int64_t index, int64_t dtype, int64_t bits);
  // Runs `tiles` tiles of a kernel. `work` is about how many multiply-adds all of them take.
  void (*launch)(Call*, int64_t kernel, const int64_t* arguments, int64_t count, int64_t tiles, int64_t scratch_bytes,
                 int64_t work);
  // Up to 8 bytes of a tensor, once the kernels before have finished.
  int64_t (*read)(Call*, const void* address, int64_t bytes);
  void (*fail)(Call*, int64_t site, const int64_t* values, int64_t count);
  void (*call_extern)(Call*, int64_t callee, const int64_t* values, int64_t count);
  // The next of the values that the last extern returned.
  int64_t (*receive)(Call*);
  // Whether this GPU has code for a kernel, and may run it. A plan that ptxas has dropped is not on offer.
  int64_t (*offers)(Call*, int64_t kernel);
  // Device memory through which one kernel's programs meet: `kCounterBytes` that each kernel finds and leaves at
  // zero, then `kExchangeBytes` that hold anything.
  void* (*exchange)(Call*);
  // Which of its candidates a choice takes for this call's sizes. It is 0 unless tuning has found a better one.
  int64_t (*choose)(Call*, int64_t choice);
  // Lets Python handle a signal, such as Ctrl-C's. A loop calls it often, and it seldom does anything.
  void (*poll)(Call*);
  // Says which kernel the launches and the memory that follow are for. It is null unless the call is being profiled.
  void (*announce)(Call*, int64_t kernel, int64_t flops, int64_t bytes);
  // The value that has been kept under a key, as `kept.h` describes it, or null.
  void* (*recall)(Call*, const int64_t* key, int64_t count);
  // Keeps a copy of a value under a key, and gives that copy.
  void* (*keep)(Call*, const int64_t* key, int64_t count, const void* memory, int64_t bytes);
};

using Host = void (*)(Call*, const Services*, const int64_t* settings, const int64_t* leaves);
using Kernel = void (*)(const int64_t* arguments, int64_t first_tile, int64_t end_tile, void* scratch);

// A CUDA status record: the failed check's number plus one, its function's number, then the values for its message.
constexpr int kStatusSlots = 32;
constexpr int64_t kCounterBytes = 16 << 10, kExchangeBytes = 8 << 20;

// The settings are these, then the generic sizes.
enum Setting : int { kValueChecks, kWorkers, kFirstGeneric };

}  // namespace ss
