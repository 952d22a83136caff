#include "errors.h"

namespace ss {
namespace {

thread_local std::string last_error;

}  // namespace

ss_status report(ss_status status, const char* message) noexcept {
  try {
    last_error = message;
  } catch (const std::bad_alloc&) {
    last_error.clear();
  }
  return status;
}

}  // namespace ss

const char* ss_last_error() { return ss::last_error.c_str(); }
