// Walks the C values of structs, tuples and lists, as their `ss_type` lays them out.
#pragma once

#include <cstdlib>
#include <cstring>
#include <new>
#include <string>

#include "tables.h"

namespace ss {

// The way from a whole value to one of its parts. It lives on the stack, and becomes text only when that is needed.
struct Path {
  const Path* parent;
  const char* name;  // It is null for a part that has only an index.
  int64_t index;

  // Such as "net.layers[0].gain".
  std::string text() const {
    if (!parent) return name;
    return parent->text() + (name ? "." + std::string(name) : "[" + std::to_string(index) + "]");
  }
  // Such as "layers.0.gain", which is how a file of weights spells it.
  std::string key() const {
    const std::string step = name ? name : std::to_string(index);
    return parent->parent ? parent->key() + "." + step : step;
  }
};

template <typename T>
T read_at(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <typename T>
void write_at(void* address, const T& value) {
  std::memcpy(address, &value, sizeof value);
}

// Calls `visit(type, address, path)` for each leaf. A list is a leaf too, which stands for its length, and `visit` may
// give it new elements before they are visited.
template <typename Byte, typename Visit>
void for_each_leaf(const ss_type& type, Byte* address, const Path& path, Visit&& visit) {
  if (type.kind == SS_KIND_STRUCT || type.kind == SS_KIND_TUPLE) {
    for (size_t i = 0; i < type.member_count; i++) {
      const ss_member& member = type.members[i];
      for_each_leaf(*member.type, address + member.offset, Path{&path, member.name, static_cast<int64_t>(i)}, visit);
    }
    return;
  }
  visit(type, address, path);
  if (type.kind != SS_KIND_LIST) return;
  const ss_list list = read_at<ss_list>(address);
  const ss_type& element = *type.members[0].type;
  for (int64_t i = 0; list.items && i < list.length; i++) {
    for_each_leaf(element, static_cast<Byte*>(list.items) + i * element.bytes, Path{&path, nullptr, i}, visit);
  }
}

// A number, or a list's length, as compiled code takes it.
inline int64_t read_bits(const ss_type& type, const void* address) {
  return type.kind == SS_KIND_BOOL ? read_at<uint8_t>(address) != 0 : read_at<int64_t>(address);
}

// Undoes `read_bits`. A list is given that many elements, which are all zeros.
inline void write_bits(const ss_type& type, void* address, int64_t bits) {
  if (type.kind == SS_KIND_BOOL) return write_at(address, bits != 0);
  if (type.kind != SS_KIND_LIST) return write_at(address, bits);
  const ss_list list{bits, std::calloc(bits + 1, type.members[0].type->bytes)};
  if (!list.items) throw std::bad_alloc();
  write_at(address, list);
}

}  // namespace ss
