// Winograd's transforms on tiles of 8x8 pixels, at the points 0, 1, -1, 2, -2, 1/2, -1/2 and infinity.
// A tile gives 6x6 outputs of a 3x3 kernel or 4x4 of a 5x5 one, for 64 multiplications. Lanes are channels.
#pragma once

#include "simd.h"

namespace statm::STATM_ISA {

constexpr int kSide = 8;
constexpr int kPoints = kSide * kSide;

STATM_INLINE Vec plus(Vec a, float factor, Vec b) { return multiply_add(splat(factor), b, a); }

// Eight pixels to their values at the points.
struct FromPixels {
  static constexpr int kIn = kSide;
  static constexpr int kOut = kSide;
  static STATM_INLINE void apply(const Vec* d, Vec* t) {
    t[0] = plus(d[0] - d[6], 5.25f, d[4] - d[2]);
    t[7] = plus(d[7] - d[1], 5.25f, d[3] - d[5]);
    const Vec even[] = {plus(d[2] + d[6], -4.25f, d[4]), plus(plus(d[6], .25f, d[2]), -1.25f, d[4]),
                        plus(plus(d[6], 4, d[2]), -5, d[4])};
    const Vec middle = d[3] * -2.5f;
    const Vec odd[] = {plus(d[1] + d[5], -4.25f, d[3]), plus(plus(middle, .5f, d[1]), 2, d[5]),
                       plus(plus(middle, 2, d[1]), .5f, d[5])};
#pragma GCC unroll 3
    for (int i = 0; i < 3; ++i) {
      t[2 * i + 1] = even[i] + odd[i];
      t[2 * i + 2] = even[i] - odd[i];
    }
  }
};

// The pairs of points are 1, 2 and 1/2. A kernel's values there carry the scale that the interpolation needs.
template <bool kScaled>
constexpr float factor(int pair, int power) {
  float value = !kScaled ? 1 : pair == 0 ? -2.f / 9 : pair == 1 ? 1.f / 90 : 32.f / 45;
  for (; power > 0; --power) {
    value *= pair == 0 ? 1 : pair == 1 ? 2 : .5f;
  }
  return value;
}

// A polynomial's coefficients to its values at the points: of a kernel's taps, or of the outputs' gradients.
template <int kCount, bool kScaled>
struct Evaluate {
  static constexpr int kIn = kCount;
  static constexpr int kOut = kSide;
  static STATM_INLINE void apply(const Vec* c, Vec* t) {
    t[0] = c[0];
    t[7] = c[kCount - 1];
#pragma GCC unroll 3
    for (int pair = 0; pair < 3; ++pair) {
      Vec parts[] = {c[0] * factor<kScaled>(pair, 0), c[1] * factor<kScaled>(pair, 1)};
#pragma GCC unroll 4
      for (int i = 2; i < kCount; ++i) {
        parts[i % 2] = plus(parts[i % 2], factor<kScaled>(pair, i), c[i]);
      }
      t[2 * pair + 1] = parts[0] + parts[1];
      t[2 * pair + 2] = parts[0] - parts[1];
    }
  }
};

// The transpose of that: from the points to outputs, or to the gradients of taps.
template <int kCount, bool kScaled>
struct Collect {
  static constexpr int kIn = kSide;
  static constexpr int kOut = kCount;
  static STATM_INLINE void apply(const Vec* t, Vec* c) {
    const Vec parts[2][3] = {{t[1] + t[2], t[3] + t[4], t[5] + t[6]}, {t[1] - t[2], t[3] - t[4], t[5] - t[6]}};
#pragma GCC unroll 6
    for (int i = 0; i < kCount; ++i) {
      const Vec* const part = parts[i % 2];
      c[i] =
          plus(plus(part[0] * factor<kScaled>(0, i), factor<kScaled>(1, i), part[1]), factor<kScaled>(2, i), part[2]);
    }
    c[0] += t[0];
    c[kCount - 1] += t[7];
  }
};

// Along both axes, from `read(row, column)` to `write(row, column, value)`.
template <class Transform, class Read, class Write>
STATM_INLINE void transform_tile(Read read, Write write) {
  Vec half[Transform::kOut][Transform::kIn], in[Transform::kIn], out[Transform::kOut];
  for (int row = 0; row < Transform::kIn; ++row) {
#pragma GCC unroll 8
    for (int column = 0; column < Transform::kIn; ++column) {
      in[column] = read(row, column);
    }
    Transform::apply(in, out);
#pragma GCC unroll 8
    for (int column = 0; column < Transform::kOut; ++column) {
      half[column][row] = out[column];
    }
  }
  for (int column = 0; column < Transform::kOut; ++column) {
    Transform::apply(half[column], out);
#pragma GCC unroll 8
    for (int row = 0; row < Transform::kOut; ++row) {
      write(row, column, out[row]);
    }
  }
}

}  // namespace statm::STATM_ISA
