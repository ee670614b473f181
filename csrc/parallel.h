// Threads and their scratch memory.
#pragma once

#include <algorithm>
#include <new>
#include <thread>
#include <vector>

#include "simd.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace geoattack {

// Zeroed memory, aligned for any vector.
template <class T>
class Buffer {
 public:
  explicit Buffer(Index count) : data_(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))) {
    std::memset(data_, 0, count * sizeof(T));
  }
  ~Buffer() { ::operator delete(data_, kAlignment); }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  operator T*() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  T* data_;
};

// For an output that is about to be written whole. From this size on, malloc maps fresh memory for every tensor, and
// faulting that in as small pages takes several times as long as the kernel.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const auto start = reinterpret_cast<std::uintptr_t>(data), first = (start + kHugePage - 1) / kHugePage * kHugePage;
  if (bytes >= 32 << 20) madvise(reinterpret_cast<void*>(first), (start + bytes - first) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

// Calls body(begin, end) on equal shares of [0, count). `cost` is one item's rough count of cycles: a share too
// small to repay waking a thread is not split off.
template <class Body>
void parallel_for(Index count, Index cost, int threads, const Body& body) {
  constexpr Index kCyclesPerThread = 20000;
  const int shares = int(std::min<Index>({threads, count, count * cost / kCyclesPerThread}));
  if (shares <= 1) return body(Index(0), count);
  const auto run = [&](int share) { body(count * share / shares, count * (share + 1) / shares); };
#ifdef _OPENMP
#pragma omp parallel for num_threads(threads) schedule(static, 1)  // all threads: resizing torch's pool is slow
  for (int share = 0; share < shares; ++share) run(share);
#else
  std::vector<std::thread> workers;
  for (int share = 1; share < shares; ++share) workers.emplace_back(run, share);
  run(0);
  for (auto& worker : workers) worker.join();
#endif
}

}  // namespace geoattack
