// A call from Python: its results are Python objects, and it lets go of the GIL while long kernels run.
#pragma once

#include <set>

#include "../call.h"
#include "../kept.h"
#include "launchers.h"

namespace ss {

// What one compiled function reaches Python through.
struct Environment {
  std::unique_ptr<Tensors> tensors;
  Launcher* launcher;      // It is null for CPU kernels.
  const PythonGpu* gpu;    // The launcher again, if that is a real GPU.
  nb::object fail;         // `fail(site, values)` raises a check's error.
  nb::object call_extern;  // `call_extern(callee, values)` gives the values to receive, and what keeps them alive.
};

class PythonCall final : public Call {
 public:
  PythonCall(Match& match, const Environment& environment);
  ~PythonCall();

  // Gives a single result, or a tuple of any other number of them.
  nb::object operator()(Host host, bool value_checks, const std::vector<Tuning>& tunings);
  // The same, for a call that is profiled. `observer` is a `CallObserver` of `profiling/observer.py`.
  nb::object observed(nb::object observer, Host host, bool value_checks, const std::vector<Tuning>& tunings);

 private:
  void* make_result(int64_t index, DType dtype, const int64_t* shape, int64_t rank) override;
  void give(int64_t index, int64_t dtype, int64_t bits) override;
  void raise(int64_t site, const int64_t* values, int64_t count) override;
  void* take_memory(int64_t bytes) override;
  void return_memory(void* memory) override;
  bool allows_tf32() override { return environment_.gpu->allows_tf32(); }
  void expect_work(int64_t work) override;
  void call_extern(int64_t callee, const int64_t* values, int64_t count) override;
  int64_t receive() override;
  void poll() override;
  void* recall(const int64_t* key, int64_t count) override { return held(kept::find({key, count})); }
  void* keep(const int64_t* key, int64_t count, const void* memory, int64_t bytes) override {
    return held(kept::add({key, count}, memory, bytes));
  }
  void before_launch() override;
  void after_launch() override;

  void* held(kept::Block block) { return held_.insert(std::move(block)).first->get(); }
  void hold_gil();
  void set_result(int64_t index, nb::object value);

  const Environment& environment_;
  nb::object launch_observer_;  // The observer, if it wants to hear of each launch.
  PyThreadState* released_ = nullptr;
  uint64_t work_with_gil_ = 0;
  int64_t next_poll_ = 0;           // in milliseconds
  SmallVector<PyObject*> results_;  // Each is an owned reference, or null.
  std::vector<nb::object> kept_;    // What externs have returned.
  std::vector<std::pair<void*, nb::object>> intermediates_;
  std::vector<int64_t> received_;  // in reverse order
  std::set<kept::Block> held_;     // Another thread may make the store forget these while the call reads them.
};

}  // namespace ss
