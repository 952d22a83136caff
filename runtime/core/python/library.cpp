#include "library.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <stdexcept>

namespace ss {

Library::Library(const char* bytes, size_t size) : file_(memfd_create("shapescript", MFD_CLOEXEC)) {
  std::string problem;
  if (file_ < 0 || write(file_, bytes, size) != static_cast<ssize_t>(size)) {
    problem = std::strerror(errno);
  } else if (!(handle_ = dlopen(("/proc/self/fd/" + std::to_string(file_)).c_str(), RTLD_NOW | RTLD_LOCAL))) {
    problem = dlerror();
  }
  if (!handle_) {
    close(file_);
    throw std::runtime_error("cannot load compiled code: " + problem);
  }
}

Library::~Library() {
  dlclose(handle_);
  close(file_);
}

void* Library::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (!address) throw std::runtime_error(std::string("compiled code has no ") + name);
  return address;
}

}  // namespace ss
