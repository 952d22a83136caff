#include "wording.h"

#include <charconv>
#include <cmath>
#include <cstring>

namespace ss {
namespace {

// Unlike `printf`, this pays no heed to the program's locale.
template <typename... Format>
std::string formatted(double x, Format... format) {
  char text[64];
  return std::string(text, std::to_chars(text, text + sizeof text, x, format...).ptr);
}

std::string six_digits(double x) { return formatted(x, std::chars_format::general, 6); }

// As Python's `repr` shows it.
std::string all_digits(double x) {
  if (x != 0 && !(std::abs(x) >= 1e-4 && std::abs(x) < 1e16)) return formatted(x, std::chars_format::scientific);
  const std::string text = formatted(x, std::chars_format::fixed);
  return text.find('.') == std::string::npos ? text + ".0" : text;
}

std::string show_range(const ss_site& site, const int64_t* bits) {
  std::string ends[2];
  for (int i = 0; i < 2; i++) {
    if (site.found != kF64) {
      ends[i] = std::to_string(bits[i]);
      continue;
    }
    double x;
    std::memcpy(&x, &bits[i], sizeof x);
    if (std::isnan(x)) return "NaN";
    // Six digits, unless that would make a value look like the bound that it has crossed.
    const auto looks_alike = [&](double bound) { return six_digits(x) == six_digits(bound) && x != bound; };
    ends[i] =
        std::any_of(site.bounds, site.bounds + site.bound_count, looks_alike) ? all_digits(x) : six_digits(x + 0.0);
  }
  return "values in [" + ends[0] + ", " + ends[1] + "]";
}

std::string show_tuple(const std::vector<std::string>& items) {
  std::string text;
  for (const std::string& item : items) text += (text.empty() ? "" : ", ") + item;
  return "(" + text + (items.size() == 1 ? ",)" : ")");
}

}  // namespace

std::string show_dtype(DLDataType dtype) {
  if (const int number = dtype_number(dtype); number >= 0) return kDTypes[number].name;
  if (dtype.code >= kBoolean) return "code " + std::to_string(dtype.code) + ", " + std::to_string(dtype.bits) + " bits";
  return long_name(dtype.code, dtype.bits) + (dtype.lanes == 1 ? "" : "x" + std::to_string(dtype.lanes));
}

std::string show_kind(DLDataType dtype) {
  if (dtype.code == kSigned || dtype.code == kUnsigned) return "integers";
  if (dtype.code == kFloat || dtype.code == kBFloat) return "floats";
  return dtype.code == kBoolean ? "booleans" : dtype.code == kComplex ? "complex numbers" : "other values";
}

std::string show_device(DLDevice device) {
  int32_t type;  // The caller's DLPack may know more types than the enumeration here has room for.
  std::memcpy(&type, &device.device_type, sizeof type);
  if (type == kDLCPU) return "cpu";
  return type == kDLCUDA ? "cuda:" + std::to_string(device.device_id) : "a device of type " + std::to_string(type);
}

std::string show_shape(const int64_t* sizes, int rank) {
  std::vector<std::string> items;
  for (int i = 0; i < rank; i++) items.push_back(std::to_string(sizes[i]));
  return show_tuple(items);
}

std::string wrong_dtype(int wanted, DLDataType found) {
  return "should hold " + show_kind(dlpack_dtype(wanted)) + " (" + kDTypes[wanted].name + "), got " + show_kind(found) +
         " (" + show_dtype(found) + ")";
}

std::string wrong_shape(const Match& match, const Match::Mismatch& mismatch, const ss_type& type) {
  if (mismatch.divides_by_zero) return "has a size that divides by zero";
  const Match::Argument& argument = match.argument(mismatch.position);
  const Leaf& leaf = *argument.leaf;
  std::vector<std::string> items;
  for (int axis = 0; axis < static_cast<int>(leaf.extents.size()); axis++) {
    if (axis == leaf.block_axis) {
      SmallVector<int64_t> block;
      if (!match.append_block(block, mismatch.known_before)) items.push_back("...");
      for (const int64_t size : block) items.push_back(std::to_string(size));
    } else {
      const std::optional<int64_t> size = match.evaluate(leaf.extents[axis], mismatch.known_before);
      items.push_back(size ? std::to_string(*size) : "?");
    }
  }
  const int64_t* shape = match.shape(mismatch.position);
  const std::string start = "should be ";
  if (leaf.kind == Leaf::kTensor) {
    return start + type.text + " = " + show_tuple(items) + ", got shape " + show_shape(shape, argument.rank);
  }
  const std::string got = ", got " + std::to_string(shape[0]);
  if (leaf.kind == Leaf::kLength) return start + type.text + ", with " + items[0] + " elements" + got;
  return start + (items[0] == "?" ? "a size, so at least 0" : items[0]) + got;
}

void fail_check(const ss_site& site, const int64_t* values) {
  const int64_t* own = values + (site.found < 0 ? 0 : 2);
  std::string text;
  for (const ss_piece* piece = site.message;; piece++) {
    text += piece->text;
    if (piece->then == SS_PIECE_LAST) throw Failure(site.status, site.where, text);
    text += piece->then == SS_PIECE_FOUND ? show_range(site, values) : std::to_string(own[piece->then]);
  }
}

}  // namespace ss
