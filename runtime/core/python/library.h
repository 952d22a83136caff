// A shared library that is loaded from bytes.
#pragma once

#include <string>

namespace ss {

class Library {
 public:
  // The bytes stay in memory, unless `path` names a file that holds them too, which tools such as `perf` can read.
  Library(const char* bytes, size_t size, const std::string& path);
  Library(const Library&) = delete;
  ~Library();

  void* symbol(const char* name) const;

 private:
  int file_ = -1;  // It stays open because the loader knows a library by its path, which has this number in it.
  void* handle_ = nullptr;
};

}  // namespace ss
