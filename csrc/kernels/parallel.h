// Threads, and the scratch memory that each works in.
#pragma once

#include <new>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

#include "simd.h"

namespace statm::STATM_ISA {

// Hands out aligned pieces of a block. With no block, it only adds up how large one must be.
class Arena {
 public:
  static constexpr Index kAlignment = 64;

  explicit Arena(char* block = nullptr) : block_(block) {}
  Index used() const { return used_; }

  template <class T = float>
  T* take(Index rows, Index columns = 1) {
    Index bytes;
    if (__builtin_mul_overflow(rows, columns * Index(sizeof(T)), &bytes) || bytes > Index(1) << 48) {
      throw std::bad_alloc();
    }
    T* piece = block_ ? reinterpret_cast<T*>(block_ + used_) : nullptr;
    used_ += divide_up(bytes, kAlignment) * kAlignment;
    return piece;
  }

 private:
  char* block_;
  Index used_ = 0;
};

// Large new memory has no pages yet, and faulting them in 4 KB at a time costs more than computing what goes there.
inline void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] std::uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kPage = 2 << 20;
  const auto start = reinterpret_cast<std::uintptr_t>(memory);
  const auto first = (start + kPage - 1) & -kPage;
  // Beyond some size, finding that many free huge pages can stall for longer than they save.
  if (bytes >= 2 * kPage && bytes <= 128 * kPage) {
    madvise(reinterpret_cast<void*>(first), (start + bytes - first) & -kPage, MADV_HUGEPAGE);
  }
#endif
}

// Memory for the length of a call, aligned for vectors.
class Block {
 public:
  explicit Block(Index bytes) : memory_(static_cast<char*>(::operator new(bytes + Arena::kAlignment))) {
    prefer_huge_pages(memory_, bytes);
  }
  Block(const Block&) = delete;
  ~Block() { ::operator delete(memory_); }
  char* data() const { return memory_ + (-reinterpret_cast<std::uintptr_t>(memory_) & (Arena::kAlignment - 1)); }

 private:
  char* memory_;
};

// Waking a thread costs about as much as this many multiply-adds.
constexpr double kWorkPerThread = 24'000;

inline int threads_for(double work, int threads) {
  return work >= threads * kWorkPerThread ? threads : int(larger(1, Index(work / kWorkPerThread)));
}

// Calls `run(worker, task)` for each task. Each thread has a worker of its own, from `make_worker(arena)`.
template <class MakeWorker, class Run>
void parallel_for(Index tasks, int threads, MakeWorker make_worker, Run run) {
  if (tasks == 0) {
    return;
  }
  threads = int(smaller(threads, tasks));
  Arena sizing;
  make_worker(sizing);
  // Allocated out here, where running out of memory can still be an exception.
  const Block memory(sizing.used() * threads);
  const auto share = [&](Index thread, Index team) {
    Arena arena(memory.data() + thread * sizing.used());
    auto worker = make_worker(arena);
    for (Index task = tasks * thread / team; task < tasks * (thread + 1) / team; ++task) {
      run(worker, task);
    }
  };
#ifdef _OPENMP
  if (threads > 1) {
#pragma omp parallel num_threads(threads)
    share(omp_get_thread_num(), omp_get_num_threads());
  } else
#endif
    share(0, 1);
}

inline void prefer_huge_pages(const Tensor& output) {
  Index elements = 1;
  for (int axis = 0; axis < output.ndim; ++axis) {
    elements *= output.shape[axis];
  }
  if (elements != output.shape[0] * output.stride[0]) {
    return;  // absent, or a view into something larger
  }
  prefer_huge_pages(output.data, elements * (output.dtype == Dtype::Float32 ? 4 : 2));
}

}  // namespace statm::STATM_ISA
