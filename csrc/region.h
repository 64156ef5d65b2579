// Zeroed memory in huge pages, which the system commits as it is first touched.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <new>
#include <utility>

#include "kernels.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

namespace logprobe {

class Region {
 public:
  Region() = default;

  explicit Region(size_t bytes) : size_(bytes), mapped_(bytes + 2 * kHugePage) {
    mapping_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping_ == MAP_FAILED) throw std::bad_alloc();
    // AddressSanitizer takes all of a mapping for valid, the slack on both sides included.
    ASAN_POISON_MEMORY_REGION(mapping_, data() - static_cast<std::byte*>(mapping_));
    ASAN_POISON_MEMORY_REGION(data() + bytes, kHugePage);
#if defined(MADV_HUGEPAGE)
    if (bytes >= kHugePage) madvise(data(), round_up(bytes, kHugePage), MADV_HUGEPAGE);
#endif
  }

  Region(Region&& other) noexcept { *this = std::move(other); }

  Region& operator=(Region&& other) noexcept {
    std::swap(mapping_, other.mapping_);
    std::swap(size_, other.size_);
    std::swap(mapped_, other.mapped_);
    return *this;
  }

  ~Region() {
    if (!mapping_) return;
    ASAN_UNPOISON_MEMORY_REGION(mapping_, mapped_);
    munmap(mapping_, mapped_);
  }

  template <class T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(round_up(reinterpret_cast<uintptr_t>(mapping_), kHugePage));
  }

  size_t size() const { return size_; }

  // What the region held is lost if it has to grow.
  template <class T>
  T* reserve(size_t count) {
    if (count * sizeof(T) > size_) *this = Region(count * sizeof(T) * 5 / 4);
    return data<T>();
  }

  // Gives the whole pages within a range back to the system.
  void release(size_t offset, size_t bytes) {
    const size_t page = size_t(sysconf(_SC_PAGESIZE));
    const size_t begin = round_up(offset, page), end = (offset + bytes) / page * page;
    if (begin < end) madvise(data() + begin, end - begin, MADV_DONTNEED);
  }

 private:
  static constexpr size_t kHugePage = 2 << 20;
  void* mapping_ = nullptr;
  size_t size_ = 0, mapped_ = 0;
};

}  // namespace logprobe
