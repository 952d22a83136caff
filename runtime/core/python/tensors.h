// Reads a call's tensors and makes its results, for one array library and one device.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <string>

#include "../signature.h"

namespace ss {

namespace nb = nanobind;

class Tensors {
 public:
  virtual ~Tensors() = default;

  // Adds a tensor to the arguments in `match`. It is false unless `object` is an ordinary, contiguous tensor of the
  // leaf's dtype, on this device, whose memory exists and can be written to if the leaf is mutable.
  virtual bool read(PyObject* object, const Leaf& leaf, Match& match) const = 0;
  virtual nb::object empty(DType dtype, const int64_t* shape, int64_t rank, void** data) const = 0;
  virtual int threads() const = 0;
  virtual bool is_grad_enabled() const { return false; }
  // Whether `torch.profiler` is recording.
  virtual bool is_profiled() const { return false; }
  virtual bool requires_grad(PyObject*) const { return false; }
  // Tells autograd that these tensors are about to change.
  virtual void note_writes(const nb::list&) const {}
};

// `device` is as `torch.device` takes it, with an index if it is a GPU.
std::unique_ptr<Tensors> torch_tensors(const std::string& device);
// NumPy has no bf16, so such an array holds the bits as uint16.
std::unique_ptr<Tensors> numpy_tensors();
// Tensors that have only a `shape`, and all lie at `kNowhere`. `make(dtype, shape)` gives a new one.
std::unique_ptr<Tensors> dry_tensors(nb::object make);
constexpr uintptr_t kNowhere = uintptr_t{1} << 60;

inline nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

inline nb::list to_list(const int64_t* values, int64_t count) {
  nb::list list;
  for (int64_t i = 0; i < count; i++) list.append(values[i]);
  return list;
}

}  // namespace ss
