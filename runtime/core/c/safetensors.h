// Reads a safetensors file: the length of a JSON header, the header, and then the bytes of the tensors.
#pragma once

#include <cstdio>
#include <map>
#include <memory>
#include <vector>

#include "errors.h"

namespace ss {

class Safetensors {
 public:
  struct Stored {
    std::string format;  // the file's name for its dtype
    int dtype;           // our number for that, or -1
    std::vector<int64_t> shape;
    int64_t begin, end;  // among the bytes that follow the header
  };

  // Checks that every tensor lies within the file, and has as many bytes as its shape needs.
  explicit Safetensors(const std::string& path);

  // Gives null if there is no such key. A key that the writer dropped as tied to another gives that one.
  const Stored* find(const std::string& key) const;
  // Whether any key is `start`, or goes on from it with a dot.
  bool has_under(const std::string& start) const;
  void read(const Stored& stored, void* into) const;

 private:
  struct Close {
    void operator()(FILE* file) const { std::fclose(file); }
  };

  void parse(const std::string& header, int64_t room);
  void read(int64_t offset, void* into, size_t bytes) const;

  const std::string path_;
  std::unique_ptr<FILE, Close> file_;
  int64_t data_start_;
  std::map<std::string, Stored> tensors_;
};

}  // namespace ss
