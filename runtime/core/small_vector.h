// A vector of plain values that lives on the stack until it grows large, so that a small call allocates nothing.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>

namespace ss {

template <typename T, size_t kInline = 32>
class SmallVector {
 public:
  SmallVector() {}
  SmallVector(size_t count, const T& value) {
    for (size_t i = 0; i < count; i++) push_back(value);
  }
  SmallVector(const SmallVector&) = delete;

  void push_back(const T& value) {
    if (size_ == capacity_) grow();
    data_[size_++] = value;
  }
  void pop_back() { size_--; }
  void append(const T* values, size_t count) {
    for (size_t i = 0; i < count; i++) push_back(values[i]);
  }

  size_t size() const { return size_; }
  T* begin() { return data_; }
  T* end() { return data_ + size_; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  T& back() { return data_[size_ - 1]; }
  T& operator[](size_t i) { return data_[i]; }
  const T& operator[](size_t i) const { return data_[i]; }

 private:
  __attribute__((noinline)) void grow() {
    std::unique_ptr<T[]> larger(new T[4 * capacity_]);
    std::copy_n(data_, size_, larger.get());
    heap_ = std::move(larger);
    data_ = heap_.get();
    capacity_ *= 4;
  }

  T inline_[kInline];
  std::unique_ptr<T[]> heap_;
  T* data_ = inline_;
  size_t size_ = 0, capacity_ = kInline;
};

}  // namespace ss
