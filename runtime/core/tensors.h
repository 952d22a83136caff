// Reads and makes PyTorch tensors, through DLPack's exchange table and the Python API.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "abi.h"

namespace ss {

namespace nb = nanobind;

// Borrowed from a tensor, and valid while that is not changed.
struct TensorView {
  void* data;
  const int64_t* shape;
  int rank;
};

class Torch {
 public:
  static const Torch& get();

  // Nothing, unless `object` is an ordinary, contiguous CPU tensor of `dtype` whose memory exists.
  std::optional<TensorView> view(PyObject* object, DType dtype) const;
  bool requires_grad(PyObject* tensor) const;
  bool is_grad_enabled() const;
  int threads() const;
  nb::object empty(DType dtype, const int64_t* shape, int64_t rank, void** data) const;

 private:
  Torch();
  struct Exchange;
  const Exchange* exchange_;
  nb::object tensor_type_, parameter_type_, is_neg_, untyped_storage_, nbytes_, storage_offset_, requires_grad_;
  nb::object is_grad_enabled_, get_num_threads_, empty_, cpu_, keywords_, dtypes_[kDTypeCount];
};

}  // namespace ss
