// Checks a call's arguments against a signature. It only says yes or no: Python words the errors.
#pragma once

#include <vector>

#include "tensors.h"

namespace ss {

class Signature {
 public:
  // `leaves` are as `describe_type` in the front end writes them, with `generics` naming the symbols.
  Signature(const nb::list& leaves, const nb::list& generics);

  size_t leaf_count() const { return leaves_.size(); }
  size_t generic_count() const { return generic_count_; }
  // Fills in each generic size, and each leaf's address or value.
  bool accepts(const Tensors& tensors, PyObject* const* arguments, int64_t* generics, int64_t* slots) const;

 private:
  struct Token {
    char kind;  // 'n' for a number, 's' for a symbol, or the operator: '+', '*', '/', '<' (min) or '>' (max)
    int64_t value;
  };
  struct Extent {
    std::vector<Token> postfix;
    int solves = -1;  // The first axis that is `factor * symbol + offset` gives that symbol.
    int64_t factor = 1, offset = 0;
  };
  struct Leaf {
    char kind;  // 't' tensor, 's' size, 'i' int, 'f' float or 'b' bool
    DType dtype;
    std::vector<Extent> extents;
  };

  static bool has_value(const Extent& extent, const int64_t* generics, int64_t value);

  std::vector<Leaf> leaves_;
  size_t generic_count_, extent_count_ = 0;
};

// A buffer on the stack, unless it is large.
class Slots {
 public:
  explicit Slots(size_t count) : spill_(count > kInline ? count : 0) {}
  int64_t* data() { return spill_.empty() ? inline_ : spill_.data(); }

 private:
  static constexpr size_t kInline = 64;
  int64_t inline_[kInline];
  std::vector<int64_t> spill_;
};

}  // namespace ss
