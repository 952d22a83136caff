#include "safetensors.h"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "../dtypes.h"
#include "json.h"

namespace ss {
namespace {

constexpr uint64_t kLongestHeader = 100'000'000;  // the format's own limit

// The format spells each of our dtypes as we do, in capitals.
int stored_dtype(const std::string& format) {
  for (int i = 0; i < kDTypeCount; i++) {
    std::string name = kDTypes[i].name;
    for (char& letter : name) letter -= letter >= 'a' ? 'a' - 'A' : 0;
    if (name == format) return i;
  }
  return -1;
}

bool has_right_length(const Safetensors::Stored& stored) {
  if (stored.begin > stored.end) return false;
  if (stored.dtype < 0) return true;
  int64_t bytes = std::count(stored.shape.begin(), stored.shape.end(), 0) ? 0 : kDTypes[stored.dtype].bits / 8;
  for (const int64_t size : stored.shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) return false;
  }
  return bytes == stored.end - stored.begin;
}

}  // namespace

Safetensors::Safetensors(const std::string& path) : path_(path), file_(std::fopen(path.c_str(), "rbe")) {
  struct stat status;
  if (!file_ || fstat(fileno(file_.get()), &status) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot open " + path);
  uint64_t length = UINT64_MAX;
  if (S_ISREG(status.st_mode) && status.st_size >= 8) read(0, &length, sizeof length);
  if (length > kLongestHeader) throw Failure(SS_ARTIFACT_ERROR, path + " is not a safetensors file");
  data_start_ = sizeof length + length;
  if (data_start_ > status.st_size) throw Failure(SS_ARTIFACT_ERROR, path + " is truncated: it ends inside its header");
  std::string header(length, ' ');
  read(sizeof length, header.data(), length);
  try {
    parse(header, status.st_size - data_start_);
  } catch (const JsonReader::Malformed& error) {
    throw Failure(SS_ARTIFACT_ERROR, path + " is damaged or not a safetensors file: " + error.what());
  }
}

void Safetensors::parse(const std::string& header, int64_t room) {
  JsonReader json(header);
  std::map<std::string, std::string> metadata;
  json.object([&](const std::string& key) {
    if (key == "__metadata__") {
      if (!json.take("null")) json.object([&](const std::string& name) { metadata[name] = json.string(); });
      return;
    }
    Stored stored{};
    std::vector<int64_t> offsets;
    json.object([&](const std::string& field) {
      if (field == "dtype") {
        stored.format = json.string();
      } else if (field == "shape" || field == "data_offsets") {
        (field == "shape" ? stored.shape : offsets) = json.counts();
      } else {
        throw JsonReader::Malformed("`" + key + "` has the unknown field `" + field + "`");
      }
    });
    if (offsets.size() != 2) throw JsonReader::Malformed("`" + key + "` needs two `data_offsets`");
    stored.dtype = stored_dtype(stored.format), stored.begin = offsets[0], stored.end = offsets[1];
    if (!has_right_length(stored)) throw JsonReader::Malformed("the bytes of `" + key + "` do not fit its shape");
    if (stored.end > room) throw Failure(SS_ARTIFACT_ERROR, path_ + " is truncated, and has lost `" + key + "`");
    tensors_[key] = std::move(stored);
  });
  // `safetensors.torch.save_model` notes each key that it drops, with the one that it keeps.
  for (const auto& [dropped, kept] : metadata) {
    if (const Stored* stored = find(kept)) tensors_.emplace(dropped, *stored);
  }
}

const Safetensors::Stored* Safetensors::find(const std::string& key) const {
  const auto found = tensors_.find(key);
  return found == tensors_.end() ? nullptr : &found->second;
}

bool Safetensors::has_under(const std::string& start) const {
  const auto next = tensors_.lower_bound(start + ".");
  return find(start) || (next != tensors_.end() && next->first.compare(0, start.size() + 1, start + ".") == 0);
}

void Safetensors::read(const Stored& stored, void* into) const {
  read(data_start_ + stored.begin, into, stored.end - stored.begin);
}

void Safetensors::read(int64_t offset, void* into, size_t bytes) const {
  if (!bytes || (fseeko(file_.get(), offset, SEEK_SET) == 0 && std::fread(into, 1, bytes, file_.get()) == bytes))
    return;
  if (std::feof(file_.get())) throw Failure(SS_ARTIFACT_ERROR, path_ + " changed while it was being read");
  throw std::system_error(errno, std::generic_category(), "cannot read " + path_);
}

}  // namespace ss
