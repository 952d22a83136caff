#include "python_call.h"

#include <algorithm>
#include <ctime>
#include <utility>

namespace ss {
namespace {

// In multiply-adds. Getting the GIL back can take far longer than a small kernel does.
constexpr uint64_t kWorthReleasingGil = 4'000'000;
constexpr int64_t kMillisecondsBetweenPolls = 100;  // Each poll takes the GIL back.

Placement placement_of(const Environment& environment) {
  if (!environment.launcher) return {nullptr, nullptr, environment.tensors->threads(), true};
  return {environment.launcher, environment.gpu ? environment.gpu->stream() : nullptr, 0, false};
}

}  // namespace

PythonCall::PythonCall(Match& match, const Environment& environment)
    : Call(match, placement_of(environment)), environment_(environment) {}

PythonCall::~PythonCall() {
  hold_gil();
  for (PyObject* result : results_) Py_XDECREF(result);
}

nb::object PythonCall::operator()(Host host, bool value_checks, const std::vector<Tuning>& tunings) {
  try {
    run(host, value_checks, tunings);
  } catch (const std::bad_alloc&) {
    hold_gil();
    PyErr_SetString(PyExc_MemoryError, "there is not enough memory for an intermediate tensor");
    throw nb::python_error();
  }
  hold_gil();
  if (results_.size() == 1) return nb::borrow(results_[0]);
  nb::object tuple = checked(PyTuple_New(results_.size()));
  for (size_t i = 0; i < results_.size(); i++) PyTuple_SET_ITEM(tuple.ptr(), i, std::exchange(results_[i], nullptr));
  return tuple;
}

nb::object PythonCall::observed(nb::object observer, Host host, bool value_checks, const std::vector<Tuning>& tunings) {
  if (nb::cast<bool>(observer.attr("sees_launches"))) launch_observer_ = observer;
  Tally tally;
  tally_ = &tally;
  const double start = Tally::now();
  nb::object results = (*this)(host, value_checks, tunings);
  const double seconds = Tally::now() - start;
  tally_ = nullptr;
  nb::list rows;
  nb::dict held;
  for (const auto& [kernel, x] : tally.rows) rows.append(nb::make_tuple(kernel, x.calls, x.seconds, x.flops, x.bytes));
  for (const auto& [kernel, bytes] : tally.held_at_peak) held[nb::cast(kernel)] = bytes;
  observer.attr("finish")(seconds, rows, held);
  return results;
}

void PythonCall::before_launch() {
  if (!launch_observer_) return;
  hold_gil();
  launch_observer_.attr("before_launch")(tally_->current());
}

void PythonCall::after_launch() {
  if (!launch_observer_) return;
  hold_gil();
  launch_observer_.attr("after_launch")();
}

void PythonCall::hold_gil() {
  if (released_) PyEval_RestoreThread(released_);
  released_ = nullptr;
  work_with_gil_ = 0;
}

// Every launch counts for something, so that a long loop of tiny kernels lets go of the GIL too.
void PythonCall::expect_work(int64_t work) {
  if (!released_ && (work_with_gil_ += work + 2000) > kWorthReleasingGil) released_ = PyEval_SaveThread();
}

void PythonCall::set_result(int64_t index, nb::object value) {
  while (results_.size() <= static_cast<size_t>(index)) results_.push_back(nullptr);
  Py_XDECREF(std::exchange(results_[index], value.release().ptr()));
}

void* PythonCall::make_result(int64_t index, DType dtype, const int64_t* shape, int64_t rank) {
  hold_gil();
  void* data;
  set_result(index, environment_.tensors->empty(dtype, shape, rank, &data));
  return data;
}

void PythonCall::give(int64_t index, int64_t dtype, int64_t bits) {
  hold_gil();
  double number;
  std::memcpy(&number, &bits, sizeof number);
  set_result(index, dtype == kF64 ? nb::cast(number) : dtype == kBool ? nb::cast(bits != 0) : nb::cast(bits));
}

void PythonCall::raise(int64_t site, const int64_t* values, int64_t count) {
  hold_gil();
  environment_.fail(site, to_list(values, count));
}

void* PythonCall::take_memory(int64_t bytes) {
  void* memory;
  nb::object tensor = environment_.tensors->empty(kU8, &bytes, 1, &memory);
  intermediates_.emplace_back(memory, std::move(tensor));
  return memory;
}

// Kernels may still be using the memory, but PyTorch gives it only to later work on the same stream.
void PythonCall::return_memory(void* memory) {
  intermediates_.erase(
      std::find_if(intermediates_.begin(), intermediates_.end(), [&](const auto& x) { return x.first == memory; }));
}

void PythonCall::call_extern(int64_t callee, const int64_t* values, int64_t count) {
  hold_gil();
  if (launcher_) launcher_->settle();
  const nb::object reply = environment_.call_extern(callee, to_list(values, count));
  received_.clear();
  for (nb::handle value : nb::object(reply[0])) received_.insert(received_.begin(), nb::cast<int64_t>(value));
  kept_.push_back(reply[1]);
}

int64_t PythonCall::receive() {
  const int64_t value = received_.back();
  received_.pop_back();
  return value;
}

void PythonCall::poll() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  const int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1'000'000;
  if (now < next_poll_) return;
  if (std::exchange(next_poll_, now + kMillisecondsBetweenPolls) == 0) return;
  hold_gil();
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace ss
