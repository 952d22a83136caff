// One run of a host program, and the services that it calls.
#pragma once

#include <csetjmp>
#include <vector>

#include "launcher.h"
#include "tensors.h"

namespace ss {

// What a compiled function reaches the outside through.
struct Environment {
  std::unique_ptr<Tensors> tensors;
  Launcher* launcher;      // null for CPU kernels
  nb::object fail;         // (site, values): raises
  nb::object call_extern;  // (callee, values): gives the values to receive, and an object that keeps them alive
};

class Call {
 public:
  // `picks` has the candidate that each choice takes, or is null.
  Call(const Environment& environment, int workers, const std::vector<int64_t>* picks);
  ~Call();

  // The results, in order.
  std::vector<nb::object> run(Host host, const int64_t* settings, const int64_t* leaves);

 private:
  // Compiled code cannot be unwound through, so a failed service sets Python's error and jumps back to `run`.
  template <auto Method>
  struct Service;

  struct Intermediate {
    void* memory;
    int64_t bytes;
    bool is_free;
    nb::object tensor;  // from PyTorch's allocator
  };

  void* allocate(const int64_t* factors, int64_t count);
  void release(void* memory);
  void* result(int64_t index, int64_t dtype, const int64_t* shape, int64_t rank);
  void give(int64_t index, int64_t dtype, int64_t bits);
  void launch(int64_t kernel, const int64_t* arguments, int64_t count, int64_t tiles, int64_t scratch_bytes,
              int64_t work);
  int64_t read(const void* address, int64_t bytes);
  void fail(int64_t site, const int64_t* values, int64_t count);
  void call_extern(int64_t callee, const int64_t* values, int64_t count);
  int64_t receive();
  int64_t offers(int64_t kernel);
  void* exchange();
  int64_t choose(int64_t choice);
  void poll();

  void hold_gil();
  void launch_on_device(int64_t kernel, const int64_t* arguments, int64_t count, int64_t tiles, int64_t scratch_bytes);
  void set_result(int64_t index, nb::object value);

  const Environment& environment_;
  Launcher* const launcher_;
  const int workers_;
  const std::vector<int64_t> picks_;
  void* const stream_;
  void* exchange_ = nullptr;
  std::jmp_buf failed_;
  PyThreadState* released_ = nullptr;
  uint64_t work_with_gil_ = 0;
  int64_t next_poll_ = 0;  // in milliseconds
  bool backwards_ = true;
  std::vector<nb::object> results_, kept_;
  std::vector<Intermediate> on_device_;
  std::vector<int64_t> received_;  // in reverse order
};

}  // namespace ss
