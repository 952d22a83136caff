// Words errors as Python does, in `call/checker.py` and `ssx/entry_specs.py`. A test compares the two.
#pragma once

#include "../signature.h"
#include "errors.h"

namespace ss {

// Gives our number for one of DLPack's dtypes, or -1.
inline int dtype_number(DLDataType dtype) {
  for (int i = 0; i < kDTypeCount; i++) {
    if (kDTypes[i].encoding == dtype.code && kDTypes[i].bits == dtype.bits && dtype.lanes == 1) return i;
  }
  return -1;
}

inline DLDataType dlpack_dtype(int dtype) { return {kDTypes[dtype].encoding, kDTypes[dtype].bits, 1}; }

std::string show_dtype(DLDataType dtype);
// Such as "floats".
std::string show_kind(DLDataType dtype);
std::string show_device(DLDevice device);
std::string show_shape(const int64_t* sizes, int rank);

// These say what is wrong with a value, in words that follow its name.
std::string wrong_dtype(int wanted, DLDataType found);
std::string wrong_shape(const Match& match, const Match::Mismatch& mismatch, const ss_type& type);

// Throws the error of a check, given the values that compiled code has passed.
[[noreturn]] void fail_check(const ss_site& site, const int64_t* values);

}  // namespace ss
