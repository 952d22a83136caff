// Loads a struct from a safetensors file, which holds its tensors under dotted keys.
#include <cmath>

#include "memory.h"
#include "safetensors.h"
#include "values.h"
#include "wording.h"

namespace ss {
namespace {

using Stored = Safetensors::Stored;

bool is_float(int dtype) { return dtype >= kF64 && dtype <= kBF16; }

double float_at(const char* address, int dtype) {
  if (dtype == kF64) return read_at<double>(address);
  if (dtype == kF32) return read_at<float>(address);
  const uint32_t bits = read_at<uint16_t>(address), wide = bits << 16;
  if (dtype == kBF16) return read_at<float>(&wide);
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                     : std::ldexp(fraction + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
  return bits >> 15 ? -size : size;
}

class Loader {
 public:
  Loader(const ss_struct& declared, const std::string& path, const std::string& prefix)
      : declared_(declared), path_(path), prefix_(prefix), file_(path) {}

  // Checks every key, dtype and shape before it reads any tensor.
  void load(const Memory& memory, char* value) {
    const Path whole{nullptr, declared_.name, 0};
    for_each_leaf(*declared_.type, value, whole, [&](auto&&... leaf) { survey(leaf...); });
    check_shapes();
    for (const Found& found : found_) {
      if (found.type->kind != SS_KIND_TENSOR || !found.stored) continue;
      const std::vector<int64_t>& shape = found.stored->shape;
      DLTensor* tensor = memory.empty(static_cast<DType>(found.type->dtype), shape.data(), shape.size()).release();
      write_at(found.address, tensor);
      if (tensor->device.device_type == kDLCPU && found.stored->dtype == found.type->dtype &&
          found.type->dtype != kBool) {
        file_.read(*found.stored, tensor->data);
      } else {
        const std::vector<char> bytes = converted(*found.stored, found.type->dtype);
        memory.copy_in(tensor->data, bytes.data(), bytes.size());
      }
    }
  }

 private:
  struct Found {
    const ss_type* type;
    char* address;
    std::string key;
    const Stored* stored;  // It is null for a list, and for an optional field that the file lacks.
  };

  [[noreturn]] void fail(ss_status status, const std::string& key, const std::string& problem) const {
    throw Failure(status, declared_.where,
                  path_ + " does not hold a `" + declared_.name + "`:\n  `" + key + "` " + problem);
  }

  // Finds a leaf in the file. Numbers and the lengths of lists are written at once.
  void survey(const ss_type& type, char* address, const Path& path) {
    const std::string key = prefix_ + path.key();
    const Stored* stored = type.kind == SS_KIND_LIST ? nullptr : file_.find(key);
    found_.push_back({&type, address, key, stored});
    if (type.kind == SS_KIND_LIST) {
      int64_t length = 0;
      while (file_.has_under(key + "." + std::to_string(length))) length++;
      return write_bits(type, address, length);
    }
    if (!stored && type.defaults)
      return write_bits(type, address, type.kind == SS_KIND_TENSOR ? 0 : type.defaults[type.dtype]);
    if (!stored) fail(SS_SHAPE_ERROR, key, "is missing");
    if (stored->dtype < 0) fail(SS_DTYPE_ERROR, key, "is stored as " + stored->format + ", which cannot be read");
    if (stored->dtype != type.dtype && !(is_float(stored->dtype) && (type.dtype == kF32 || type.dtype == kF64))) {
      fail(SS_DTYPE_ERROR, key, wrong_dtype(type.dtype, dlpack_dtype(stored->dtype)));
    }
    if (type.kind == SS_KIND_TENSOR) return;
    if (!stored->shape.empty())
      fail(SS_SHAPE_ERROR, key,
           "should be a number, got shape " + show_shape(stored->shape.data(), stored->shape.size()));
    write_bits(type, address, read_bits(type, converted(*stored, type.dtype).data()));
  }

  void check_shapes() const {
    const Signature signature(declared_.signature);
    Match match(signature);
    match.read([&](const Leaf& leaf) {
      if (const Found& found = found_[match.count()]; leaf.kind != Leaf::kTensor) {
        match.add_number(leaf, read_bits(*found.type, found.address));
      } else if (found.stored) {
        match.add_tensor(leaf, nullptr, found.stored->shape.data(), found.stored->shape.size());
      } else {
        match.add_absent(leaf);
      }
      return true;
    });
    // A size that is decided only later may rest on one that no field reveals. A call checks those.
    if (const auto mismatch = match.solve(); mismatch && mismatch->known_before == mismatch->position) {
      const Found& found = found_[mismatch->position];
      fail(SS_SHAPE_ERROR, found.key, wrong_shape(match, *mismatch, *found.type));
    }
  }

  // A bool becomes 0 or 1, whatever byte the file has for it.
  std::vector<char> converted(const Stored& stored, int dtype) const {
    std::vector<char> bytes(stored.end - stored.begin);
    file_.read(stored, bytes.data());
    if (dtype == kBool) std::replace_if(bytes.begin(), bytes.end(), [](char x) { return x != 0; }, 1);
    if (dtype == stored.dtype) return bytes;
    const size_t from = kDTypes[stored.dtype].bits / 8, to = kDTypes[dtype].bits / 8, count = bytes.size() / from;
    std::vector<char> result(count * to);
    for (size_t i = 0; i < count; i++) {
      const double x = float_at(&bytes[i * from], stored.dtype);
      dtype == kF64 ? write_at(&result[i * to], x) : write_at(&result[i * to], static_cast<float>(x));
    }
    return result;
  }

  const ss_struct& declared_;
  const std::string path_, prefix_;
  const Safetensors file_;
  std::vector<Found> found_;
};

}  // namespace
}  // namespace ss

ss_status ss_load(const ss_struct* declared, const ss_context* context, const char* path, const char* prefix,
                  DLDevice device, void* value) {
  if (!path || !value) return ss::report(SS_SYSTEM_ERROR, "loading needs a path, and a struct to fill");
  std::memset(value, 0, declared->type->bytes);
  const ss_status status = ss::reporting([&] {
    if (const int32_t type = ss::read_at<int32_t>(&device.device_type); type != kDLCPU && type != kDLCUDA) {
      throw ss::Failure(SS_DEVICE_ERROR, "weights can be loaded on cpu or cuda, not on " + ss::show_device(device));
    }
    const ss::Memory memory(context ? *context : ss_context{}, device);
    ss::Loader(*declared, path, prefix ? prefix : "").load(memory, static_cast<char*>(value));
  });
  if (status != SS_OK) ss_free_value(declared->type, value);
  return status;
}
