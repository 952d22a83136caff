// Turns exceptions into a status and a message, as none may reach a caller in C.
#pragma once

#include <stdexcept>
#include <string>

#include "tables.h"

namespace ss {

struct Failure : std::runtime_error {
  Failure(ss_status status, const std::string& message) : std::runtime_error(message), status(status) {}
  Failure(ss_status status, const char* where, const std::string& problem)
      : Failure(status, where + (": " + problem)) {}

  ss_status status;
};

// Keeps the message for `ss_last_error` on this thread.
ss_status report(ss_status status, const char* message) noexcept;

template <typename Work>
ss_status reporting(Work&& work) {
  try {
    work();
    return SS_OK;
  } catch (const Failure& failure) {
    return report(failure.status, failure.what());
  } catch (const std::bad_alloc&) {
    return report(SS_MEMORY_ERROR, "there is not enough memory for a tensor");
  } catch (const std::exception& error) {
    return report(SS_SYSTEM_ERROR, error.what());
  }
}

}  // namespace ss
