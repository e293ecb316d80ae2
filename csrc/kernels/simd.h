// A vector of floats, as wide as the instruction set being compiled allows.
//
// Everything under kernels/ lives in that instruction set's namespace and uses no standard container: the linker
// would otherwise be free to share, say, an AVX-512 copy of a function with the portable build.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "../tensor.h"

#define STATM_INLINED __attribute__((always_inline))
#define STATM_INLINE inline STATM_INLINED

namespace statm::STATM_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#else
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = std::uint16_t __attribute__((vector_size(2 * kLanes)));

struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};

constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
constexpr Index larger(Index a, Index b) { return a < b ? b : a; }
constexpr Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index padded(Index count) { return divide_up(count, kLanes) * kLanes; }

STATM_INLINE Vec splat(float x) { return x - Vec{}; }
STATM_INLINE Vec maximum(Vec a, Vec b) { return a > b ? a : b; }

// Spelled out, so that equal rows round alike whichever loop or tail they fall in.
STATM_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

STATM_INLINE Vec to_float32(Shorts x, BFloat16) {
#if defined(__AVX512F__)
  return Vec(Bits(_mm512_cvtepu16_epi32(__m256i(x))) << 16);
#elif defined(__AVX2__)
  return Vec(Bits(_mm256_cvtepu16_epi32(__m128i(x))) << 16);
#else
  return Vec(__builtin_convertvector(x, Bits) << 16);
#endif
}

STATM_INLINE Shorts from_float32(Vec x, BFloat16) {
  const Bits bits = Bits(x);
  const Bits nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(x == x ? nearest_even : Bits{} + 0x7FC0, Shorts);
}

STATM_INLINE Vec to_float32(Shorts x, Float16) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(__m256i(x));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(x));
#else
  const Bits bits = __builtin_convertvector(x, Bits);
  const Bits size = (bits & 0x7FFF) << 13;
  const Bits normal = size + (112u << 23);
  const Bits subnormal = Bits(Vec(size + (113u << 23)) - 0x1p-14f);
  return Vec((size >= 31u << 23 ? size | 0x7F800000 : size < 1u << 23 ? subnormal : normal) | (bits & 0x8000) << 16);
#endif
}

STATM_INLINE Shorts from_float32(Vec x, Float16) {
#if defined(__AVX512F__)
  return Shorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const Bits size = Bits(x) & 0x7FFFFFFF;
  const Bits normal = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  const Bits subnormal = Bits(Vec(size) + 0.5f) - (126u << 23);
  const Bits beyond = size > 0x7F800000 ? Bits{} + 0x7E00 : Bits{} + 0x7C00;
  const Bits rounded = size >= 143u << 23 ? beyond : size < 113u << 23 ? subnormal : normal;
  return __builtin_convertvector(rounded | (Bits(x) >> 16 & 0x8000), Shorts);
#endif
}

STATM_INLINE Bits lane_numbers() {
  Bits numbers{};
  for (int lane = 0; lane < kLanes; ++lane) {
    numbers[lane] = lane;
  }
  return numbers;
}

// AddressSanitizer does not see masked or streamed loads and stores, so under it they are copies.
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
#define STATM_MASKED_512
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
#define STATM_MASKED_256
#endif

// The first `count` elements at `from`, then zeros. Nothing beyond them is touched.
template <class V, class T>
STATM_INLINE V read(const T* from, Index count) {
  V x{};
  if (count >= kLanes) {
    std::memcpy(&x, from, sizeof x);
    return x;
  }
#ifdef STATM_MASKED_256
  if constexpr (sizeof(T) == 4) {
    return V(_mm256_maskload_ps(reinterpret_cast<const float*>(from), __m256i(lane_numbers() < std::uint32_t(count))));
  }
#endif
#ifdef STATM_MASKED_512
  if constexpr (sizeof(T) == 4) {
    return V(_mm512_maskz_loadu_ps((1u << count) - 1, from));
  } else {
    return V(_mm256_maskz_loadu_epi16((1u << count) - 1, from));
  }
#else
  std::memcpy(&x, from, count * sizeof(T));
  return x;
#endif
}

template <class V, class T>
STATM_INLINE void write(T* to, V x, Index count) {
  if (count >= kLanes) {
    return void(std::memcpy(to, &x, sizeof x));
  }
#ifdef STATM_MASKED_256
  if constexpr (sizeof(T) == 4) {
    return _mm256_maskstore_ps(to, __m256i(lane_numbers() < std::uint32_t(count)), x);
  }
#endif
#ifdef STATM_MASKED_512
  if constexpr (sizeof(T) == 4) {
    _mm512_mask_storeu_ps(to, (1u << count) - 1, __m512(x));
  } else {
    _mm256_mask_storeu_epi16(to, (1u << count) - 1, __m256i(x));
  }
#else
  std::memcpy(to, &x, count * sizeof(T));
#endif
}

template <class T>
STATM_INLINE Vec load(const T* from, Index count = kLanes) {
  if constexpr (sizeof(T) == 4) {
    return read<Vec>(from, count);
  } else {
    return to_float32(read<Shorts>(from, count), T{});
  }
}

template <class T>
STATM_INLINE void store(T* to, Vec x, Index count = kLanes) {
  if constexpr (sizeof(T) == 4) {
    write(to, x, count);
  } else {
    write(to, from_float32(x, T{}), count);
  }
}

STATM_INLINE std::uintptr_t address(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

// Asks for memory that will be needed soon. The hardware's own prefetcher stops at every page. Any address is safe.
STATM_INLINE void prefetch(const void* near, Index bytes_ahead = 4096) {
  __builtin_prefetch(reinterpret_cast<const void*>(address(near) + bytes_ahead));
}

// As `prefetch`, for memory that is needed later: it stays out of the first-level cache.
STATM_INLINE void prefetch_far(const void* near, Index bytes_ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(address(near) + bytes_ahead), 0, 2);
}

// Writes an aligned vector past the caches, which saves reading its line first. Call `finish_streaming` after the last.
STATM_INLINE void stream(float* to, Vec x) {
#if defined(STATM_MASKED_512)
  _mm512_stream_ps(to, x);
#elif defined(STATM_MASKED_256)
  _mm256_stream_ps(to, x);
#else
  store(to, x);
#endif
}

STATM_INLINE void finish_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// Calls `step(column, count)` for each vector of a row. In the loop the count is a constant, so its loads are whole.
template <class Step>
STATM_INLINE void for_vectors(Index width, Step step) {
  Index column = 0;
  for (; column + kLanes <= width; column += kLanes) {
    step(column, Index(kLanes));
  }
  if (column < width) {
    step(column, width - column);
  }
}

template <int kFirst, int... kLane>
STATM_INLINE Vec every_other(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * kLane + kFirst)...);
#else
  return __builtin_shuffle(a, b, Bits{(2 * kLane + kFirst)...});
#endif
}
STATM_INLINE Vec evens(Vec a, Vec b) { return every_other<0>(a, b, std::make_integer_sequence<int, kLanes>{}); }
STATM_INLINE Vec odds(Vec a, Vec b) { return every_other<1>(a, b, std::make_integer_sequence<int, kLanes>{}); }

STATM_INLINE Vec first_lanes(Vec x, Index count) {
  return count >= kLanes ? x : lane_numbers() < std::uint32_t(larger(count, 0)) ? x : Vec{};
}

STATM_INLINE float sum_lanes(Vec x) {
  for (int lanes = kLanes; lanes > 1; lanes /= 2) {
    x = evens(x, x) + odds(x, x);
  }
  return x[0];
}

STATM_INLINE Vec inverse_root(Vec x) {
  for (int lane = 0; lane < kLanes; ++lane) {
    x[lane] = __builtin_sqrtf(x[lane]);
  }
  return 1.f / x;
}

// NaN passes through.
STATM_INLINE Vec relu(Vec x) { return x < 0.f ? Vec{} : x; }

// Lane i is the sum of the lanes of `row(i)`: one shuffle tree for all rows, in place of one for each.
template <int kCount = kLanes, class Row>
STATM_INLINE Vec sum_each(Row row, int first = 0) {
  if constexpr (kCount == 1) {
    return row(first);
  } else {
    const Vec a = sum_each<kCount / 2>(row, first);
    const Vec b = sum_each<kCount / 2>(row, first + kCount / 2);
    return evens(a, b) + odds(a, b);
  }
}

STATM_INLINE void transpose(Vec (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Vec dealt[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      dealt[i] = evens(rows[2 * i], rows[2 * i + 1]);
      dealt[i + kLanes / 2] = odds(rows[2 * i], rows[2 * i + 1]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      rows[i] = dealt[i];
    }
  }
}

// 2^x for x <= 0. Tiny results become 0, which keeps slow subnormal numbers out of later arithmetic. NaN stays NaN.
STATM_INLINE Vec exp2_negative(Vec x) {
  const Vec shifted = x + 0x1.8p23f;  // rounds to an integer, held in the low bits
  const Vec y = (x - (shifted - 0x1.8p23f)) * 0.69314718f;
  Vec series = splat(1.f / 5040);
  for (float coefficient : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) {
    series = multiply_add(series, y, splat(coefficient));
  }
  return x < -100.f ? Vec{} : series * Vec((Bits(shifted) + 127) << 23);
}

// Calls `run` with a value of the element type.
template <class Run>
void with_dtype(Dtype dtype, Run run) {
  if (dtype == Dtype::Float32) {
    run(float{});
  } else if (dtype == Dtype::Float16) {
    run(Float16{});
  } else {
    run(BFloat16{});
  }
}

}  // namespace statm::STATM_ISA
