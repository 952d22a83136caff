// The dtypes, in the order that numbers them in the ABI. `dtypes.py` has the same list for Python.
#pragma once

#include <cstdint>
#include <string>

namespace ss {

enum DType : int { kF64, kF32, kF16, kBF16, kI64, kI32, kI16, kI8, kU8, kBool, kDTypeCount };

// DLPack's codes for the kinds of element.
enum Encoding : uint8_t { kSigned = 0, kUnsigned = 1, kFloat = 2, kBFloat = 4, kComplex = 5, kBoolean = 6 };

constexpr struct {
  const char* name;
  Encoding encoding;
  uint8_t bits;
} kDTypes[kDTypeCount] = {{"f64", kFloat, 64},  {"f32", kFloat, 32},  {"f16", kFloat, 16},  {"bf16", kBFloat, 16},
                          {"i64", kSigned, 64}, {"i32", kSigned, 32}, {"i16", kSigned, 16}, {"i8", kSigned, 8},
                          {"u8", kUnsigned, 8}, {"bool", kBoolean, 8}};

constexpr int width_of(DType dtype) { return kDTypes[dtype].bits / 8; }

// The name that PyTorch and NumPy give to a type of element, such as "float32".
inline std::string long_name(int encoding, int bits) {
  constexpr const char* kPrefixes[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
  if (encoding == kBoolean) return "bool";
  return (encoding < kBoolean ? kPrefixes[encoding] : "unknown") + std::to_string(bits);
}

}  // namespace ss
