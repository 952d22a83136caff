// Checks the shapes of a call's arguments, works out its generic sizes, and finds `mut` arguments that overlap others.
//
// Arguments arrive flattened: a struct is its fields, and a list is its length followed by its elements. Each of
// these values is a leaf. Python and the C library both check their calls here, and each words its own errors.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "abi.h"
#include "small_vector.h"

namespace ss {

// The size that one axis must have, as an expression in the function's generic sizes.
struct Extent {
  enum Operator : int { kNumber, kSymbol, kAdd, kMultiply, kDivide, kMin, kMax };
  struct Token {
    Operator op;
    int64_t value;
  };

  std::vector<Token> postfix;
  // If the expression is `factor * generic + offset`, the number of that generic, which the axis then reveals.
  int solves;
  int64_t factor, offset;
};

// What one leaf must be.
struct Leaf {
  enum Kind : int { kTensor, kSize, kLength, kInt, kFloat, kBool };

  Kind kind;
  DType dtype;
  bool is_mutable;
  int block_axis;  // The extent that stands for `...`, which is any number of axes, or -1.
  int span;        // For a list's length: how many of the leaves that follow describe one element.
  std::vector<Extent> extents;
};

struct Signature {
  // Reads the numbers that `encode` in `ssx/encoding.py` writes.
  explicit Signature(const int64_t* words);

  int generic_count;
  int block_generic;                   // The generic that is the product of the axes under `...`, or -1.
  std::vector<int> result_block_axes;  // For each result, its axis that stands for `...`, or -1.
  std::vector<Leaf> leaves;
};

// The addresses that a tensor covers.
struct Span {
  uintptr_t begin, end;
  size_t position;
  bool is_mutable;
};

// Gives the positions of each mutable span and each other span that it overlaps, in order. It sorts the spans.
std::vector<std::pair<size_t, size_t>> find_overlaps(Span* first, Span* last);

// One call's arguments, matched against a signature.
class Match {
 public:
  static constexpr int kAbsent = -1;             // the rank of a tensor that is left out
  static constexpr size_t kUnsolved = SIZE_MAX;  // As `known_before`, it is after every argument.

  struct Argument {
    const Leaf* leaf;
    size_t first_size;
    int rank;  // A size or a list's length counts as a shape of rank 1.
  };
  struct Mismatch {
    size_t position;
    size_t known_before;  // The message should show only the generic sizes that arguments before this one revealed.
    bool divides_by_zero;
  };

  explicit Match(const Signature& signature)
      : signature_(signature),
        settings_(kFirstGeneric + signature.generic_count, 0),
        solved_by_(signature.generic_count, kUnsolved) {}

  // Calls `reader(leaf)` for each leaf in turn, which either adds the next argument or returns false to stop.
  template <typename Reader>
  bool read(Reader&& reader) {
    return read(signature_.leaves.data(), signature_.leaves.data() + signature_.leaves.size(), reader);
  }
  // The tensor must be contiguous.
  void add_tensor(const Leaf& leaf, const void* data, const int64_t* shape, int rank) {
    arguments_.push_back({&leaf, sizes_.size(), rank});
    sizes_.append(shape, rank);
    slots_.push_back(reinterpret_cast<int64_t>(data));
    has_mutable_ |= leaf.is_mutable;
  }
  // An optional tensor that the caller has left out. It fits any shape, and needs `supply` before the call can run.
  void add_absent(const Leaf& leaf) {
    arguments_.push_back({&leaf, sizes_.size(), kAbsent});
    slots_.push_back(0);
  }
  void supply(size_t position, const void* data) { slots_[position] = reinterpret_cast<int64_t>(data); }
  // A float is given as its bits.
  void add_number(const Leaf& leaf, int64_t value) {
    arguments_.push_back({&leaf, sizes_.size(), static_cast<int>(leaf.extents.size())});
    sizes_.push_back(value);
    slots_.push_back(value);
  }

  // Works out the generic sizes, and gives the first argument whose shape is wrong.
  std::optional<Mismatch> solve();
  std::vector<std::pair<size_t, size_t>> overlaps() const;
  // Gives nothing if the extent overflows, divides by zero, or needs a generic that is not `known_before`.
  std::optional<int64_t> evaluate(const Extent& extent, size_t known_before) const;
  // Appends the axes that `...` stands for. It is false if no argument before `known_before` has revealed them.
  bool append_block(SmallVector<int64_t>& shape, size_t known_before = kUnsolved) const;

  const Signature& signature() const { return signature_; }
  size_t count() const { return arguments_.size(); }
  bool has_mutable() const { return has_mutable_; }
  const Argument& argument(size_t position) const { return arguments_[position]; }
  const int64_t* shape(size_t position) const { return sizes_.begin() + arguments_[position].first_size; }
  // These two are the last arguments of the host program.
  int64_t* settings() { return settings_.begin(); }
  const int64_t* slots() const { return slots_.begin(); }

 private:
  enum class Verdict { kRight, kWrong, kUndecided, kDividesByZero };

  template <typename Reader>
  bool read(const Leaf* first, const Leaf* last, Reader& reader) {
    for (const Leaf* leaf = first; leaf != last; leaf += 1 + leaf->span) {
      if (!reader(*leaf)) return false;
      for (int64_t left = leaf->span ? slots_.back() : 0; left > 0; left--) {
        if (!read(leaf + 1, leaf + 1 + leaf->span, reader)) return false;
      }
    }
    return true;
  }
  Verdict check(size_t position);
  bool check_block(size_t position, const int64_t* sizes, int rank);
  Verdict evaluate(const Extent& extent, size_t known_before, int64_t& value) const;

  const Signature& signature_;
  SmallVector<Argument> arguments_;
  SmallVector<int64_t, 64> sizes_;
  SmallVector<int64_t> slots_, settings_;
  SmallVector<size_t> solved_by_;  // For each generic, the position of the argument that revealed it.
  const int64_t* block_ = nullptr;
  int block_rank_ = 0;
  size_t block_position_ = kUnsolved;
  bool has_mutable_ = false;
};

}  // namespace ss
