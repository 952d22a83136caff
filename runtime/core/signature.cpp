#include "signature.h"

#include <algorithm>

namespace ss {

Signature::Signature(const int64_t* words) {
  generic_count = *words++;
  block_generic = *words++;
  result_block_axes.resize(*words++);
  for (int& axis : result_block_axes) axis = *words++;
  leaves.resize(*words++);
  for (Leaf& leaf : leaves) {
    leaf.kind = static_cast<Leaf::Kind>(*words++);
    leaf.dtype = static_cast<DType>(*words++);
    leaf.is_mutable = *words++;
    leaf.block_axis = *words++;
    leaf.span = *words++;
    leaf.extents.resize(*words++);
    for (Extent& extent : leaf.extents) {
      extent.solves = *words++;
      extent.factor = *words++;
      extent.offset = *words++;
      extent.postfix.resize(*words++);
      for (Extent::Token& token : extent.postfix) {
        token.op = static_cast<Extent::Operator>(*words++);
        token.value = *words++;
      }
    }
  }
}

std::vector<std::pair<size_t, size_t>> find_overlaps(Span* first, Span* last) {
  last = std::remove_if(first, last, [](const Span& span) { return span.begin == span.end; });
  std::sort(first, last, [](const Span& a, const Span& b) { return a.begin < b.begin; });
  std::vector<std::pair<size_t, size_t>> pairs;
  for (const Span* a = first; a != last; a++) {
    for (const Span* b = a + 1; b != last && b->begin < a->end; b++) {
      if (a->is_mutable) pairs.emplace_back(a->position, b->position);
      if (b->is_mutable) pairs.emplace_back(b->position, a->position);
    }
  }
  std::sort(pairs.begin(), pairs.end());
  return pairs;
}

std::vector<std::pair<size_t, size_t>> Match::overlaps() const {
  SmallVector<Span> spans;
  for (size_t i = 0; i < count(); i++) {
    const Leaf& leaf = *arguments_[i].leaf;
    if (leaf.kind != Leaf::kTensor || arguments_[i].rank == kAbsent) continue;
    uintptr_t bytes = width_of(leaf.dtype);
    for (int axis = 0; axis < arguments_[i].rank; axis++) bytes *= shape(i)[axis];
    const uintptr_t begin = slots_[i];
    spans.push_back({begin, begin + bytes, i, leaf.is_mutable});
  }
  return find_overlaps(spans.begin(), spans.end());
}

Match::Verdict Match::evaluate(const Extent& extent, size_t known_before, int64_t& value) const {
  if (extent.solves >= 0 && extent.factor == 1 && extent.offset == 0) {  // Most axes are just one generic.
    value = settings_[kFirstGeneric + extent.solves];
    return solved_by_[extent.solves] < known_before ? Verdict::kRight : Verdict::kUndecided;
  }
  SmallVector<int64_t> stack;
  for (const Extent::Token& token : extent.postfix) {
    if (token.op == Extent::kSymbol && solved_by_[token.value] >= known_before) return Verdict::kUndecided;
    if (token.op == Extent::kNumber || token.op == Extent::kSymbol) {
      stack.push_back(token.op == Extent::kNumber ? token.value : settings_[kFirstGeneric + token.value]);
      continue;
    }
    const int64_t b = stack.back();
    stack.pop_back();
    int64_t& a = stack.back();
    if (token.op == Extent::kAdd && __builtin_add_overflow(a, b, &a)) return Verdict::kWrong;
    if (token.op == Extent::kMultiply && __builtin_mul_overflow(a, b, &a)) return Verdict::kWrong;
    if (token.op == Extent::kMin) a = std::min(a, b);
    if (token.op == Extent::kMax) a = std::max(a, b);
    if (token.op == Extent::kDivide) {
      if (b == 0) return Verdict::kDividesByZero;
      if (a == INT64_MIN) return Verdict::kWrong;
      a = a / b - (a % b != 0 && (a < 0) != (b < 0));
    }
  }
  value = stack.back();
  return Verdict::kRight;
}

std::optional<int64_t> Match::evaluate(const Extent& extent, size_t known_before) const {
  int64_t value;
  return evaluate(extent, known_before, value) == Verdict::kRight ? std::optional(value) : std::nullopt;
}

bool Match::append_block(SmallVector<int64_t>& shape, size_t known_before) const {
  if (block_position_ >= known_before) return false;
  shape.append(block_, block_rank_);
  return true;
}

// The first tensor with `...` says which axes those are, and every later one must have the same.
bool Match::check_block(size_t position, const int64_t* sizes, int rank) {
  if (block_position_ != kUnsolved) return std::equal(sizes, sizes + rank, block_, block_ + block_rank_);
  int64_t product = std::find(sizes, sizes + rank, 0) == sizes + rank;
  for (int i = 0; i < rank; i++) {
    if (__builtin_mul_overflow(product, sizes[i], &product)) return false;
  }
  block_ = sizes, block_rank_ = rank, block_position_ = position;
  settings_[kFirstGeneric + signature_.block_generic] = product;
  solved_by_[signature_.block_generic] = position;
  return true;
}

Match::Verdict Match::check(size_t position) {
  if (arguments_[position].rank == kAbsent) return Verdict::kRight;
  const Leaf& leaf = *arguments_[position].leaf;
  const int64_t* sizes = shape(position);
  const int count = leaf.extents.size(), extra = arguments_[position].rank - count;
  const bool is_ranked =
      leaf.block_axis < 0 ? extra == 0 : extra >= -1 && check_block(position, sizes + leaf.block_axis, extra + 1);
  if (!is_ranked) return Verdict::kWrong;
  const auto size_at = [&](int axis) { return sizes[axis > leaf.block_axis ? axis + extra : axis]; };
  for (int axis = 0; axis < count; axis++) {
    const Extent& extent = leaf.extents[axis];
    if (axis == leaf.block_axis || extent.solves < 0 || solved_by_[extent.solves] != kUnsolved) continue;
    int64_t rest;
    if (__builtin_sub_overflow(size_at(axis), extent.offset, &rest) || rest < 0) return Verdict::kWrong;
    settings_[kFirstGeneric + extent.solves] = extent.factor == 1 ? rest : rest / extent.factor;
    solved_by_[extent.solves] = position;
  }
  Verdict verdict = Verdict::kRight;
  for (int axis = 0; axis < count; axis++) {
    if (axis == leaf.block_axis) continue;
    int64_t wanted;
    const Verdict found = evaluate(leaf.extents[axis], kUnsolved, wanted);
    if (found == Verdict::kUndecided) {
      verdict = found;
    } else if (found != Verdict::kRight) {
      return found;
    } else if (wanted != size_at(axis)) {
      return Verdict::kWrong;
    }
  }
  return verdict;
}

std::optional<Match::Mismatch> Match::solve() {
  // An axis such as `m * n` may come before the axes that reveal `m` and `n`, so its argument is checked again later.
  SmallVector<size_t> undecided;
  for (size_t i = 0; i < count(); i++) {
    const Verdict verdict = check(i);
    if (verdict == Verdict::kUndecided) {
      undecided.push_back(i);
    } else if (verdict != Verdict::kRight) {
      return Mismatch{i, i, verdict == Verdict::kDividesByZero};
    }
  }
  // A generic that only the elements of an empty list could have revealed stays 0.
  for (size_t& position : solved_by_) position = std::min(position, count());
  for (const size_t i : undecided) {
    const Verdict verdict = check(i);
    if (verdict != Verdict::kRight) return Mismatch{i, kUnsolved, verdict == Verdict::kDividesByZero};
  }
  return std::nullopt;
}

}  // namespace ss
