// One run of a host program, and the services that it calls. Python and the C library each have a subclass, which
// makes the results and raises the errors.
#pragma once

#include <csetjmp>
#include <exception>
#include <stdexcept>
#include <vector>

#include "launcher.h"
#include "signature.h"
#include "tally.h"
#include "tuning.h"

namespace ss {

// Where a call runs.
struct Placement {
  Launcher* launcher;  // It is null for CPU kernels.
  void* stream;
  int threads;
  bool uses_workspace;  // If not, intermediates come from `take_memory`.
};

class Call {
 public:
  // The arguments in `match` must have passed its checks.
  Call(Match& match, const Placement& placement);
  Call(const Call&) = delete;

  // Throws whatever a service has thrown, and `std::bad_alloc` if there is no memory for an intermediate.
  void run(Host host, bool value_checks, const std::vector<Tuning>& tunings);

 protected:
  ~Call();

  // Makes the tensor that is result `index`, and gives its memory.
  virtual void* make_result(int64_t index, DType dtype, const int64_t* shape, int64_t rank) = 0;
  virtual void give(int64_t index, int64_t dtype, int64_t bits) = 0;
  // Throws the error of a check.
  virtual void raise(int64_t site, const int64_t* values, int64_t count) = 0;
  // Memory for an intermediate. What has not been returned when the call ends is the subclass's to free.
  virtual void* take_memory(int64_t bytes) = 0;
  virtual void return_memory(void* memory) = 0;
  virtual bool allows_tf32() = 0;
  // This comes before each CPU kernel, with about the number of its multiply-adds.
  virtual void expect_work(int64_t) {}
  virtual void call_extern(int64_t callee, const int64_t* values, int64_t count);
  virtual int64_t receive() { return 0; }
  virtual void poll() {}
  // Only Python has frozen tensors, so only its calls run code that asks for these two.
  virtual void* recall(const int64_t*, int64_t) { throw std::logic_error("nothing is frozen"); }
  virtual void* keep(const int64_t*, int64_t, const void*, int64_t) { throw std::logic_error("nothing is frozen"); }
  // These two stand around each launch of a call that has a tally.
  virtual void before_launch() {}
  virtual void after_launch() {}

  Launcher* const launcher_;
  Tally* tally_ = nullptr;  // A subclass sets it before `run`, to have the call profiled.

 private:
  // Compiled code cannot be unwound through, so a service that throws keeps its exception and jumps back to `run`.
  template <auto Method>
  struct Service;

  struct Intermediate {
    void* memory;
    int64_t bytes;
    bool is_free;
  };

  void* allocate(const int64_t* factors, int64_t count);
  void release(void* memory);
  void* result(int64_t index, int64_t dtype, const int64_t* shape, int64_t rank);
  void launch(int64_t kernel, const int64_t* arguments, int64_t count, int64_t tiles, int64_t scratch_bytes,
              int64_t work);
  int64_t read(const void* address, int64_t bytes);
  void fail(int64_t site, const int64_t* values, int64_t count);
  int64_t offers(int64_t kernel);
  void* exchange();
  int64_t choose(int64_t choice);
  void announce(int64_t kernel, int64_t flops, int64_t bytes) { tally_->announce(kernel, flops, bytes); }

  void* take_intermediate(int64_t bytes);
  void* make_whole_result(int64_t index, DType dtype, const int64_t* shape, int64_t rank);
  void launch_on_cpu(int64_t kernel, const int64_t* arguments, int64_t tiles, int64_t scratch_bytes, int64_t work);
  void launch_on_device(int64_t kernel, const int64_t* arguments, int64_t count, int64_t tiles, int64_t scratch_bytes);

  Match& match_;
  void* const stream_;
  const int workers_;
  const bool uses_workspace_;
  bool has_allocated_ = false, backwards_ = true;
  std::vector<int64_t> picks_;  // The candidate that each choice takes. It is a copy, as tuning may go on meanwhile.
  void* exchange_ = nullptr;
  std::jmp_buf failed_;
  std::exception_ptr error_;
  std::vector<Intermediate> taken_;
};

}  // namespace ss
