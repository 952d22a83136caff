// A shared library that is loaded from bytes.
#pragma once

#include <string>

namespace ss {

class Library {
 public:
  Library(const char* bytes, size_t size);
  Library(const Library&) = delete;
  ~Library();

  void* symbol(const char* name) const;

 private:
  int file_;  // It stays open because the loader knows a library by its path, which has this number in it.
  void* handle_ = nullptr;
};

}  // namespace ss
