// A "same" convolution of stride 1 on channels-last images, by Winograd's method: at each of a tile's 64 points it is
// one matmul over the channels. It takes [B, height, width, inputs] to [B, height, width, outputs].
//
// An image of twice the side may stand for one with four times the channels, a phase for each pixel of a 2x2 block.
// That makes a transposed convolution of stride 2, and its gradient.
#pragma once

#include "../kernels.h"
#include "matrix.h"
#include "parallel.h"
#include "winograd.h"

namespace statm::STATM_ISA {

// A line more than is needed, so that strides are off a power of two and spread over the cache's sets.
constexpr Index kSkew = 16;

template <int kKernel>
class Convolver {
 public:
  explicit Convolver(const Convolution& args)
      : args_(args),
        inputs_(args.weight.shape[args.mirrored ? 2 : 0]),
        outputs_(args.weight.shape[3]),
        strip_(outputs_ % 64 == 0   ? 64
               : outputs_ % 32 == 0 ? 32
                                    : 16),
        strips_(outputs_ / strip_),
        across_(divide_up(args.width, kStep)),
        per_image_(divide_up(args.height, kStep) * across_),
        tiles_(args.x.shape[0] * per_image_),
        pitch_(inputs_ + kSkew),
        panel_(inputs_ * strip_ + kSkew),
        threads_(threads_for(double(tiles_) * inputs_ * outputs_, args.threads)),
        memory_(strips_ * kPoints * panel_ * sizeof(float)),
        panels_(reinterpret_cast<float*>(memory_.data())) {}

  // A task is a block of tiles.
  void forward() {
    for_each_tap([&](auto taps, auto points) STATM_INLINED {
      transform_tile<Evaluate<kKernel, true>>([&](int i, int j) STATM_INLINED { return load(taps(i, j)); },
                                              [&](int i, int j, Vec x) STATM_INLINED { store(points(i, j), x); });
    });
    // Wider layers need more tiles to pay for a pass over their weights.
    const Index most = inputs_ * outputs_ > 128 * 128 ? 48 : 24;
    const Index block = divide_up(tiles_, divide_up(divide_up(tiles_, most), threads_) * threads_);
    const Index in_step = block * pitch_ + kSkew * (block % 2 == 0);
    const Index out_step = block * strip_ + kSkew;
    const auto make_worker = [&](Arena& arena) { return arena.take(kPoints, in_step + out_step); };
    parallel_for(divide_up(tiles_, block), threads_, make_worker, [&](float* in, Index task) {
      float* const sums = in + kPoints * in_step;
      const Index first = task * block;
      const Index count = smaller(block, tiles_ - first);
      for (Index i = 0; i < count; ++i) {
        read_tile(first + i, in + i * pitch_, in_step);
      }
      for (Index strip = 0; strip < strips_; ++strip) {
        for (Index point = 0; point < kPoints; ++point) {
          const float* const weights = panel(strip, point);
          Lookahead next;
          next.add(weights + panel_, panel_ * sizeof(float));
          SmallMatmul{.out = sums + point * out_step,
                      .out_pitch = strip_,
                      .left = {.data = in + point * in_step, .row_stride = pitch_, .inner_stride = 1},
                      .right = weights,
                      .right_pitch = strip_,
                      .rows = count,
                      .inner = inputs_,
                      .columns = strip_,
                      .lookahead = &next}
              .compute();
        }
        for (Index i = 0; i < count; ++i) {
          write_tile(first + i, strip * strip_, sums + i * strip_, out_step);
        }
      }
    });
  }

  // Threads transform a block of tiles together, and then share out the points. So every sum has one owner and one
  // order.
  void weight_grads() {
    const Index block = smaller(96, tiles_);
    const Index in_step = block * pitch_ + kSkew * (block % 2 == 0);
    const Index out_step = block * outputs_ + kSkew;
    const Block shared(kPoints * (in_step + out_step) * sizeof(float));
    float* const in = reinterpret_cast<float*>(shared.data());
    float* const grads = in + kPoints * in_step;
    float* const grad_bias = args_.bias.floats();
    clear(grad_bias, outputs_);
    for (Index first = 0; first < tiles_; first += block) {
      const Index count = smaller(block, tiles_ - first);
      for_each(count, [&](Index i) {
        read_tile(first + i, in + i * pitch_, in_step);
        read_grads(first + i, grads + i * strip_, out_step, block * strip_);
      });
      for_each(kPoints * strips_, [&](Index task) {
        const Index point = task / strips_;
        const Index strip = task % strips_;
        const float* const right = grads + point * out_step + strip * block * strip_;
        Lookahead next;
        next.add(right + block * strip_, count * strip_ * sizeof(float));
        if (strip == strips_ - 1) {
          next.add(in + (point + 1) * in_step, count * pitch_ * sizeof(float));
        }
        SmallMatmul{.out = panel(strip, point),
                    .out_pitch = strip_,
                    .left = {.data = in + point * in_step, .row_stride = 1, .inner_stride = pitch_},
                    .right = right,
                    .right_pitch = strip_,
                    .rows = inputs_,
                    .inner = count,
                    .columns = strip_,
                    .accumulate = first > 0,
                    .lookahead = &next}
            .compute();
        // At the point (1, 1), a tile's value is its sum.
        for (Index i = 0; point == kSide + 1 && i < count; ++i) {
          add_row(grad_bias + strip * strip_, right + i * strip_, strip_);
        }
      });
    }
    for_each_tap([&](auto taps, auto points) STATM_INLINED {
      transform_tile<Collect<kKernel, true>>([&](int i, int j) STATM_INLINED { return load(points(i, j)); },
                                             [&](int i, int j, Vec x) STATM_INLINED { store(taps(i, j), x); });
    });
  }

 private:
  static constexpr int kStep = kSide + 1 - kKernel;

  // One vector of channels of a tile, in an image of either side.
  struct Patch {
    Index corner, row_step, column_step;
    unsigned rows, columns;  // bit i says that this row or column is inside the image
    STATM_INLINE bool has(int i, int j) const { return rows >> i & columns >> j & 1; }
    STATM_INLINE Index at(int i, int j) const { return corner + i * row_step + j * column_step; }
  };

  // Calls `run(channel, patch)` for `count` channels from `first` on.
  template <class Run>
  STATM_INLINE void for_patches(const Tensor& image, Index tile, Index margin, Index first, Index count,
                                Run run) const {
    const Index top = tile % per_image_ / across_ * kStep - margin;
    const Index left = tile % across_ * kStep - margin;
    const Index scale = image.shape[1] / args_.height;
    const Index channels = image.shape[3];
    const auto inside = [](Index start, Index size) {
      return (1u << smaller(size - start, kSide)) - (1u << larger(-start, 0));
    };
    Patch patch{.corner = 0,
                .row_step = scale * image.stride[1],
                .column_step = scale * channels,
                .rows = inside(top, args_.height),
                .columns = inside(left, args_.width)};
    const Index corner = tile / per_image_ * image.stride[0] + top * patch.row_step + left * patch.column_step;
    for (Index channel = first; channel < first + count; channel += kLanes) {
      const bool lower = channel >= 2 * channels;  // two phases lie side by side, and the other two below them
      patch.corner = corner + channel + lower * (image.stride[1] - 2 * channels);
      run(channel, patch);
    }
  }

  void read_tile(Index tile, float* to, Index step) const {
    const float* const x = args_.x.floats();
    for_patches(args_.x, tile, kKernel / 2, 0, inputs_, [&](Index channel, const Patch patch) STATM_INLINED {
      const auto write = [&](int i, int j, Vec value)
                             STATM_INLINED { store(to + (i * kSide + j) * step + channel, value); };
      const Index ahead = kStep * patch.column_step * sizeof(float);
      if ((patch.rows & patch.columns) != 0xFF) {
        return transform_tile<FromPixels>(
            [&](int i, int j) STATM_INLINED { return patch.has(i, j) ? load(x + patch.at(i, j)) : Vec{}; }, write);
      }
      transform_tile<FromPixels>(
          [&](int i, int j) STATM_INLINED {
            if (j >= kSide - kStep) {
              prefetch(x + patch.at(i, j), ahead);
            }
            return load(x + patch.at(i, j));
          },
          write);
    });
  }

  void write_tile(Index tile, Index first, const float* from, Index step) const {
    float* const out = args_.out.floats();
    const bool with_relu = args_.relu;
    for_patches(args_.out, tile, 0, first, strip_, [&](Index channel, const Patch patch) STATM_INLINED {
      const Vec bias = args_.bias ? load(args_.bias.floats() + channel) : Vec{};
      const auto read = [&](int i, int j)
                            STATM_INLINED { return load(from + (i * kSide + j) * step + channel - first); };
      transform_tile<Collect<kStep, false>>(read, [&](int i, int j, Vec value) STATM_INLINED {
        if (!patch.has(i, j)) {
          return;
        }
        prefetch(out + patch.at(i, j), kStep * patch.column_step * sizeof(float));
        store(out + patch.at(i, j), with_relu ? relu(value + bias) : value + bias);
      });
    });
  }

  // Tiles of outputs do not overlap, so this is also where the gradient passes back through the ReLU.
  void read_grads(Index tile, float* to, Index step, Index strip_step) const {
    const float* const grad_output = args_.out.floats();
    const float* const relu_output = args_.relu_output.floats();
    float* const grad_pre_relu = args_.grad_pre_relu.floats();
    for_patches(args_.out, tile, 0, 0, outputs_, [&](Index channel, const Patch patch) STATM_INLINED {
      const Index ahead = kStep * patch.column_step * sizeof(float);
      const auto read = [&](int i, int j) STATM_INLINED {
        if (!patch.has(i, j)) {
          return Vec{};
        }
        prefetch(grad_output + patch.at(i, j), ahead);
        Vec grad = load(grad_output + patch.at(i, j));
        if (!relu_output) {
          return grad;
        }
        prefetch(relu_output + patch.at(i, j), ahead);
        grad = load(relu_output + patch.at(i, j)) <= 0.f ? Vec{} : grad;
        store(grad_pre_relu + patch.at(i, j), grad);
        return grad;
      };
      float* const column = to + channel / strip_ * strip_step + channel % strip_;
      transform_tile<Evaluate<kStep, false>>(
          read, [&](int i, int j, Vec value) STATM_INLINED { store(column + (i * kSide + j) * step, value); });
    });
  }

  // The weights at one point, for a strip of the outputs: [inputs, strip].
  float* panel(Index strip, Index point) const { return panels_ + (strip * kPoints + point) * panel_; }

  // Calls `run(taps, points)` for each vector of weights, with its address at each tap and at each point.
  template <class Run>
  void for_each_tap(Run run) const {
    for_each(strips_ * inputs_, [&](Index task) {
      const Index strip = task / inputs_;
      const Index input = task % inputs_;
      const Index point_step = panel_;
      const Index tap_step = args_.mirrored ? -inputs_ * outputs_ : outputs_;
      const Index first_tap =
          args_.mirrored ? (1 - kKernel * kKernel) * tap_step + input * outputs_ : input * args_.weight.stride[0];
      for (Index column = 0; column < strip_; column += kLanes) {
        float* const taps = args_.weight.floats() + first_tap + strip * strip_ + column;
        float* const points = panel(strip, 0) + input * strip_ + column;
        run([=](int i, int j) STATM_INLINED { return taps + (i * kKernel + j) * tap_step; },
            [=](int i, int j) STATM_INLINED { return points + (i * kSide + j) * point_step; });
      }
    });
  }

  template <class Run>
  void for_each(Index tasks, Run run) const {
    parallel_for(tasks, threads_, [](Arena&) { return 0; }, [&](int, Index task) { run(task); });
  }

  const Convolution& args_;
  const Index inputs_, outputs_;  // channels
  const Index strip_;             // output channels in one matmul
  const Index strips_;
  const Index across_;     // tiles in a row of an image
  const Index per_image_;  // tiles in an image
  const Index tiles_;      // in the batch
  const Index pitch_;      // of a tile's transformed inputs
  const Index panel_;      // the size of what `panel` gives
  const int threads_;
  const Block memory_;
  float* const panels_;
};

// Weights are stored by output, and lanes run along the outputs. torch would take longer over this than the
// convolution.
inline void transpose_matrix(const Tensor& from, const Tensor& to, int threads) {
  constexpr Index kBlock = 64;
  const Index rows = from.shape[0];
  const Index columns = from.shape[1];
  const Index blocks = divide_up(rows, kBlock);
  const auto make_worker = [](Arena& arena) { return arena.take(kBlock, kBlock); };
  parallel_for(blocks * divide_up(columns, kBlock), threads_for(double(rows) * columns, threads), make_worker,
               [&](float* block, Index task) {
                 const Index row = task % blocks * kBlock;
                 const Index column = task / blocks * kBlock;
                 const Index height = smaller(kBlock, rows - row);
                 const Index width = smaller(kBlock, columns - column);
                 pack_transposed(block, from.floats() + row * columns + column, columns, height, width);
                 for (Index i = 0; i < width; ++i) {
                   unpack_row(to.floats() + (column + i) * rows + row, block + i * padded(height), height);
                 }
               });
}

inline void convolve(const Convolution& args) {
  prefer_huge_pages(args.out);
  args.weight.shape[1] == 3 ? Convolver<3>(args).forward() : Convolver<5>(args).forward();
}

inline void convolve_weight_grads(const Convolution& args) {
  prefer_huge_pages(args.grad_pre_relu);
  args.weight.shape[1] == 3 ? Convolver<3>(args).weight_grads() : Convolver<5>(args).weight_grads();
}

}  // namespace statm::STATM_ISA
