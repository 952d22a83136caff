// Takes the arguments of a call from C apart, and checks them.
#pragma once

#include "memory.h"
#include "values.h"
#include "wording.h"

namespace ss {

class Arguments {
 public:
  // Checks each tensor's device, dtype and layout. `addresses` has that of each argument.
  Arguments(const ss_function& function, const void* const* addresses);

  DLDevice device() const { return device_; }
  // The function's code for this device and these dtypes.
  ss_code& code() const;
  // Adds them to `match`, and checks their shapes and that no `mut` one overlaps another. The seed comes last, if the
  // function takes one.
  void check(Match& match, const void* seed) const;
  // Makes each optional tensor that is NULL, full of its default. They must live until the call ends.
  std::vector<Memory::Tensor> supply_defaults(Match& match, const Memory& memory) const;

 private:
  struct Value {
    const ss_type* type;
    const char* address;
  };

  void check_device(const DLTensor& tensor);
  void check_dtype(const DLTensor& tensor, const ss_type& type, const ss_parameter& parameter);
  void check_layout(const DLTensor& tensor) const;
  // Gives the parameter that a leaf belongs to, and its path.
  std::pair<const ss_parameter*, std::string> locate(size_t position) const;
  [[noreturn]] void fail(const ss_parameter& parameter, const std::string& path, ss_status status,
                         const std::string& problem) const;
  [[noreturn]] void fail_at(size_t position, ss_status status, const std::string& problem) const;
  // Blames the leaf that was added last.
  [[noreturn]] void fail(ss_status status, const std::string& problem) const {
    fail_at(values_.size() - 1, status, problem);
  }

  const ss_function& function_;
  const void* const* const addresses_;
  SmallVector<Value> values_;
  SmallVector<int, 4> dtypes_;  // that of each dtype variable
  DLDevice device_;
  bool has_device_ = false, has_absent_ = false;
};

}  // namespace ss
