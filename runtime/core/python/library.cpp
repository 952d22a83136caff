#include "library.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <stdexcept>

namespace ss {

Library::Library(const char* bytes, size_t size, const std::string& path) {
  std::string problem, name = path;
  if (path.empty()) {
    file_ = memfd_create("shapescript", MFD_CLOEXEC);
    if (file_ < 0 || write(file_, bytes, size) != static_cast<ssize_t>(size)) problem = std::strerror(errno);
    name = "/proc/self/fd/" + std::to_string(file_);
  }
  if (problem.empty() && !(handle_ = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL))) problem = dlerror();
  if (!handle_) {
    if (file_ >= 0) close(file_);
    throw std::runtime_error("cannot load compiled code: " + problem);
  }
}

Library::~Library() {
  dlclose(handle_);
  if (file_ >= 0) close(file_);
}

void* Library::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (!address) throw std::runtime_error(std::string("compiled code has no ") + name);
  return address;
}

}  // namespace ss
