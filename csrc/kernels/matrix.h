// Small float matrices in scratch memory, whose rows are padded to whole vectors.
// A "pitch" is the stride between such rows. To "pack" is to copy into scratch as float32, and to "unpack" to copy
// back.
#pragma once

#include "simd.h"

namespace statm::STATM_ISA {

template <class From>
STATM_INLINE void pack_row(float* to, const From* from, Index width) {
  for_vectors(width, [&](Index column, Index count) STATM_INLINED { store(to + column, load(from + column, count)); });
}

template <class From>
STATM_INLINE void add_row(float* to, const From* from, Index width) {
  for_vectors(width, [&](Index column, Index count)
                         STATM_INLINED { store(to + column, load(to + column) + load(from + column, count)); });
}

template <class To>
STATM_INLINE void unpack_row(To* to, const float* from, Index width) {
  for_vectors(width, [&](Index column, Index count) STATM_INLINED { store(to + column, load(from + column), count); });
}

STATM_INLINE void copy_row(float* to, const float* from, Index width) {
  for_vectors(width,
              [&](Index column, Index count) STATM_INLINED { store(to + column, load(from + column, count), count); });
}

template <class T>
STATM_INLINE void clear(T* to, Index count) {
  if (count > 0) {
    std::memset(to, 0, count * sizeof(T));
  }
}

// `to` is [padded(width), padded(rows)].
template <class From>
void pack_transposed(float* to, const From* from, Index row_stride, Index rows, Index width) {
  const Index pitch = padded(rows);
  for (Index first = 0; first < rows; first += kLanes) {
    for_vectors(width, [&](Index column, Index count) STATM_INLINED {
      Vec tile[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        tile[i] = first + i < rows ? load(from + (first + i) * row_stride + column, count) : Vec{};
      transpose(tile);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        store(to + (column + i) * pitch + first, tile[i]);
    });
  }
}

// Centres each column of a [rows, columns] matrix. Gives the means, and the inverse standard deviations.
inline void centre_columns(float* matrix, Index rows, Index columns, float eps, float* means, float* inverses) {
  for (Index column = 0; column < columns; column += kLanes) {
    Vec sum{}, squares{};
    for (Index row = 0; row < rows; ++row) {
      sum += load(matrix + row * columns + column);
    }
    const Vec mean = sum / float(rows);
    for (Index row = 0; row < rows; ++row) {
      const Vec centred = load(matrix + row * columns + column) - mean;
      store(matrix + row * columns + column, centred);
      squares += centred * centred;
    }
    store(means + column, mean);
    store(inverses + column, inverse_root(squares / float(rows) + eps));
  }
}

// The left operand of a matmul. Its entries are broadcast one by one, so it may be read in any order.
struct LeftOperand {
  const float* data;
  Index row_stride, inner_stride;
};

// Memory to fetch while arithmetic goes on, a cache line at a time, so that neither waits for the other.
class Lookahead {
 public:
  void clear() {
    count_ = 0;
    next_ = end_ = 0;
  }

  void add(const void* start, Index bytes) {
    const auto first = reinterpret_cast<std::uintptr_t>(start);
    if (start && count_ < kMaxSpans) {
      spans_[count_++] = {.begin = first, .end = first + bytes};
    }
  }

  // The address of `lines` more lines, or 0 if none are left.
  STATM_INLINE std::uintptr_t take(Index lines) {
    if (next_ >= end_) {
      if (count_ == 0) {
        return 0;
      }
      --count_;
      next_ = spans_[count_].begin;
      end_ = spans_[count_].end;
    }
    return std::exchange(next_, next_ + 64 * lines);
  }

 private:
  static constexpr int kMaxSpans = 12;
  struct Span {
    std::uintptr_t begin, end;
  };
  Span spans_[kMaxSpans];
  std::uintptr_t next_ = 0, end_ = 0;
  int count_ = 0;
};

// out[rows, columns] = left[rows, inner] x right[inner, columns], where `columns` is whole vectors.
struct SmallMatmul {
  float* out;
  Index out_pitch;
  LeftOperand left;
  const float* right;
  Index right_pitch;
  Index rows, inner, columns;
  bool accumulate = false;  // to what `out` holds
  Lookahead* lookahead = nullptr;

  void compute() const {
    constexpr int kWidest = kRegisters == 32 ? 4 : 2;
    for (Index column = 0; column < columns; column += kWidest * kLanes) {
      strip<kWidest>(column);
    }
  }

 private:
  template <int kVectors>
  void strip(Index column) const {
    if constexpr (kVectors > 1) {
      if (column + kVectors * kLanes > columns) {
        return strip<kVectors - 1>(column);
      }
    }
    constexpr int kTallest = int(smaller(8, kRegisters * 3 / 4 / kVectors));
    for (Index row = 0; row < rows; row += kTallest) {
      tile<kTallest, kVectors>(row, column);
    }
  }

  template <int kRows, int kVectors>
  void tile(Index row, Index column) const {
    if constexpr (kRows > 1) {
      if (row + kRows > rows) {
        return tile<kRows - 1, kVectors>(row, column);
      }
    }
    float* const corner = out + row * out_pitch + column;
    const Index pitch = out_pitch;
    Vec sums[kRows][kVectors];
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
      for (int c = 0; c < kVectors; ++c) {
        sums[r][c] = accumulate ? load(corner + r * pitch + c * kLanes) : Vec{};
      }
    const float* a = left.data + row * left.row_stride;
    const float* b = right + column;
    const std::uintptr_t ahead = lookahead ? lookahead->take(inner) : 0;
    for (Index i = 0; i < inner; ++i, a += left.inner_stride, b += right_pitch) {
      if (ahead) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + 64 * i), 0, 2);
      }
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const Vec entry = splat(a[r * left.row_stride]);
#pragma GCC unroll 4
        for (int c = 0; c < kVectors; ++c) {
          sums[r][c] = multiply_add(entry, load(b + c * kLanes), sums[r][c]);
        }
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
      for (int c = 0; c < kVectors; ++c) {
        store(corner + r * pitch + c * kLanes, sums[r][c]);
      }
  }
};

}  // namespace statm::STATM_ISA
