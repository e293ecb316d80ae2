// Slot attention, forward and backward, for queries [B, N, D] and features [B, P, D]:
//
//   masks = softmax over slots of (scale * q . k)                     [B, N, P]
//   out   = the mean of v over positions, weighted by the masks       [B, N, D]
//
// A task is a span of one sample's positions, and a second pass adds up the spans.
// The norm's weight and bias are linear, so they are applied to the N queries and results, never to the P positions.
#pragma once

#include "../kernels.h"
#include "matrix.h"
#include "parallel.h"
#include "softmax.h"

namespace statm::STATM_ISA {

// Fixed, so that the number of threads changes no bit.
constexpr Index kSpan = 704;
constexpr Index kTile = 64;

inline float inverse_total(const Slots& args, float total) {
  return total + args.total_epsilon == 0 ? 1 : 1 / (total + args.total_epsilon);
}

template <class T>
T* row_of(const Tensor& tensor, Index sample, Index row) {
  return static_cast<T*>(tensor.data) + sample * tensor.stride[0] + row * tensor.stride[1];
}

template <class T>
class SlotWorker {
 public:
  // A span's result has a row for each slot, with its total after it; then, for the backward pass, the norm's two rows.
  static Index result_pitch(const Slots& args) { return padded(args.dim) + kLanes; }
  static Index result_size(const Slots& args) { return (args.slots + 2) * result_pitch(args); }

  SlotWorker(const Slots& args, Arena& arena) : args_(args), pitch_(padded(args.dim)) {
    active_slots_ = arena.take<Index>(args.slots);
    for (float** each : {&factors_, &sums_}) {
      *each = arena.take(2 * args.slots, pitch_);
    }
    for (float** each : {&dots_, &attention_}) {
      *each = arena.take(2 * args.slots, kTile);
    }
    for (float** each : {&transposed_, &rows_, &grads_}) {
      *each = arena.take(kTile, pitch_);
    }
    for (float** each : {&means_, &inverses_, &along_}) {
      *each = arena.take(kTile);
    }
    offsets_ = arena.take(3, args.slots);
    totals_ = arena.take(args.slots, kLanes);
    norm_ = arena.take(2, pitch_);
  }

  void forward(Index sample, Index first, float* result) {
    begin(sample);
    for_tiles(first, [&] {
      compute_dots(args_.k, 1);
      softmax_over_slots().forward();
      for (Index i = 0; i < active_count_; ++i) {
        float* const attention = attention_ + i * lanes_;
        if (args_.masks) {
          unpack_row(row_of<T>(args_.masks, sample, active_slots_[i]) + position_, attention, tile_);
        }
        for (Index lane = 0; lane < lanes_; lane += kLanes) {
          store(attention + lane, load(attention + lane) + args_.weight_epsilon);
        }
      }
      add_weighted(attention_, args_.v ? args_.v : args_.k);
    });
    for (Index slot = 0, i = 0; args_.masks && slot < args_.slots; ++slot) {
      if (i < active_count_ && active_slots_[i] == slot) {
        ++i;
      } else {
        clear(row_of<T>(args_.masks, sample, slot) + first, smaller(kSpan, args_.positions - first));
      }
    }
    clear(result, result_size(args_));
    for (Index i = 0; i < active_count_; ++i) {
      copy_row(result + active_slots_[i] * result_pitch(args_), sums_ + i * pitch_, pitch_);
      result[active_slots_[i] * result_pitch(args_) + pitch_] = sum_lanes(load(totals_ + i * kLanes));
    }
  }

  void backward(Index sample, Index first, float* result) {
    begin(sample);
    // The gradient of a weight is grad_mean . (value - mean) / total.
    float* const grad_offsets = offsets_ + active_count_;
    float* const inverse_totals = offsets_ + 2 * active_count_;
    for (Index i = 0; i < active_count_; ++i) {
      const float* const mean = row_of<const float>(args_.saved, sample, active_slots_[i]);
      inverse_totals[i] = inverse_total(args_, mean[args_.dim]);
      fold_norm(active_count_ + i, row_of<const T>(args_.grad_output, sample, active_slots_[i]));
      grad_offsets[i] = grad_offsets[i] * args_.total_epsilon * inverse_totals[i] -
                        dot(factors_ + (active_count_ + i) * pitch_, mean);
    }
    for_tiles(first, [&] { backward_tile(grad_offsets, inverse_totals); });
    finish_backward(first == 0, result);
  }

 private:
  // Lists the sample's active slots, folds the norm into their queries, and clears the sums.
  void begin(Index sample) {
    sample_ = sample;
    active_count_ = 0;
    for (Index slot = 0; slot < args_.slots; ++slot) {
      if (!args_.slot_mask || *row_of<const std::uint8_t>(args_.slot_mask, sample, slot)) {
        active_slots_[active_count_++] = slot;
      }
    }
    if (args_.norm_weight) {
      pack_row(norm_, static_cast<const T*>(args_.norm_weight.data), args_.dim);
      pack_row(norm_ + pitch_, static_cast<const T*>(args_.norm_bias.data), args_.dim);
    }
    for (Index i = 0; i < active_count_; ++i) {
      fold_norm(i, row_of<const T>(args_.q, sample, active_slots_[i]));
    }
    clear(sums_, active_count_ * pitch_);
    clear(totals_, active_count_ * kLanes);
  }

  float dot(const float* left, const float* right) const {
    Vec sum{};
    for_vectors(args_.dim,
                [&](Index at, Index count) STATM_INLINED { sum += load(left + at, count) * load(right + at, count); });
    return sum_lanes(sum);
  }

  // A factor and an offset such that row . norm(x) = factor . standardised(x) + offset. A standardised x sums to 0, so
  // the factor may be centred. The gradient through it then needs no centring.
  void fold_norm(Index index, const T* row) {
    float* const factor = factors_ + index * pitch_;
    pack_row(factor, row, args_.dim);
    offsets_[index] = args_.norm_weight ? dot(factor, norm_ + pitch_) : 0;
    if (!args_.norm_weight) {
      return;
    }
    const float mean = dot(factor, norm_) / args_.dim;
    for_vectors(args_.dim, [&](Index at, Index count) STATM_INLINED {
      store(factor + at, first_lanes(load(factor + at) * load(norm_ + at) - mean, count));
    });
  }

  template <class Run>
  void for_tiles(Index first, Run run) {
    const Index end = smaller(first + kSpan, args_.positions);
    for (position_ = first; position_ < end; position_ += kTile) {
      tile_ = smaller(kTile, end - position_);
      lanes_ = padded(tile_);
      run();
    }
  }

  // dots[slot, position] = factor . standardised(features[position]), for `sets` sets of factors from set `first` on.
  void compute_dots(const Tensor& features, Index sets, Index first = 0) {
    const Index lanes = lanes_;
    const Index rows = sets * active_count_;
    float* const dots = dots_ + first * active_count_ * lanes;
    pack_transposed(transposed_, row_of<const T>(features, sample_, position_), features.stride[1], tile_, args_.dim);
    if (args_.norm_weight) {
      centre_columns(transposed_, args_.dim, lanes, args_.norm_eps, means_, inverses_);
    }
    SmallMatmul{.out = dots,
                .out_pitch = lanes,
                .left = {.data = factors_ + first * active_count_ * pitch_, .row_stride = pitch_, .inner_stride = 1},
                .right = transposed_,
                .right_pitch = lanes,
                .rows = rows,
                .inner = args_.dim,
                .columns = lanes}
        .compute();
    for (Index row = 0; args_.norm_weight && row < rows; ++row) {
      for (Index lane = 0; lane < lanes; lane += kLanes) {
        store(dots + row * lanes + lane, load(dots + row * lanes + lane) * load(inverses_ + lane));
      }
    }
  }

  // The softmax over slots, on this tile's logits.
  Softmax softmax_over_slots() {
    const Index lanes = lanes_;
    for (Index i = 0; i < active_count_; ++i) {
      for (Index at = i * lanes; at < (i + 1) * lanes; at += kLanes) {
        store(attention_ + at, load(dots_ + at) + offsets_[i]);
      }
    }
    return {.weights = attention_,
            .keys = active_count_,
            .queries = lanes,
            .scale = args_.scale,
            .dropout = no_dropout_,
            .row_keys = nullptr,
            .key_numbers = nullptr,
            .branch = 0};
  }

  // sums[slot] += weights[slot, position] * standardised(features[position]), and totals[slot] += the weights.
  void add_weighted(const float* weights, const Tensor& features) {
    const Index dim = args_.dim;
    const Index pitch = pitch_;
    const Index lanes = lanes_;
    const Index tile = tile_;
    const Index stride = features.stride[1];
    const bool normed = args_.norm_weight.present;
    const T* from = row_of<const T>(features, sample_, position_);
    for (Index p = 0; p < tile; ++p, from += stride) {
      const float mean = normed ? means_[p] : 0;
      const float inverse = normed ? inverses_[p] : 1;
      float* const to = rows_ + p * pitch;
      for_vectors(dim, [&](Index at, Index count) STATM_INLINED {
        prefetch(from + at, kTile * stride * sizeof(T));
        store(to + at, first_lanes((load(from + at, count) - mean) * inverse, count));
      });
    }
    SmallMatmul{.out = sums_,
                .out_pitch = pitch,
                .left = {.data = weights, .row_stride = lanes, .inner_stride = 1},
                .right = rows_,
                .right_pitch = pitch,
                .rows = active_count_,
                .inner = tile,
                .columns = pitch,
                .accumulate = true}
        .compute();
    for (Index i = 0; i < active_count_; ++i) {
      Vec total = load(totals_ + i * kLanes);
      for (Index lane = 0; lane < lanes; lane += kLanes) {
        total += first_lanes(load(weights + i * lanes + lane), tile - lane);
      }
      store(totals_ + i * kLanes, total);
    }
  }

  // Writes this tile's feature gradients, and adds its share of the queries' gradients to `sums_`.
  void backward_tile(const float* grad_offsets, const float* inverse_totals) {
    const Index lanes = lanes_;
    const Index half = active_count_ * lanes;
    if (args_.v) {
      compute_dots(args_.k, 1);
      compute_dots(args_.v, 1, 1);
    } else {
      compute_dots(args_.k, 2);
    }
    float* const weights = attention_;
    float* const grad_logits = attention_ + half;
    for (Index i = 0; i < active_count_; ++i) {
      float* const grads = grad_logits + i * lanes;
      const float* const dots = dots_ + half + i * lanes;
      for (Index lane = 0; lane < lanes; lane += kLanes) {
        store(grads + lane, (load(dots + lane) + grad_offsets[i]) * inverse_totals[i]);
      }
      if (args_.grad_masks) {
        add_row(grads, row_of<const T>(args_.grad_masks, sample_, active_slots_[i]) + position_, tile_);
      }
    }
    softmax_over_slots().backward(grad_logits);
    for (Index lane = 0; lane < lanes; lane += kLanes) {
      Vec along{};
      for (Index i = 0, at = lane; i < active_count_; ++i, at += lanes) {
        const Vec weight = (load(weights + at) + args_.weight_epsilon) * inverse_totals[i];
        store(weights + at, weight);
        along += load(grad_logits + at) * load(dots_ + at) + weight * load(dots_ + half + at);
      }
      store(along_ + lane, along / float(args_.dim));
    }
    add_weighted(grad_logits, args_.k);
    SmallMatmul{.out = grads_,
                .out_pitch = pitch_,
                .left = {.data = grad_logits, .row_stride = 1, .inner_stride = lanes},
                .right = factors_,
                .right_pitch = pitch_,
                .rows = tile_,
                .inner = active_count_,
                .columns = pitch_}
        .compute();
    if (args_.v) {
      write_grads(args_.grad_k);
    }
    SmallMatmul{.out = grads_,
                .out_pitch = pitch_,
                .left = {.data = weights, .row_stride = 1, .inner_stride = lanes},
                .right = factors_ + active_count_ * pitch_,
                .right_pitch = pitch_,
                .rows = tile_,
                .inner = active_count_,
                .columns = pitch_,
                .accumulate = !args_.v}
        .compute();
    write_grads(args_.v ? args_.grad_v : args_.grad_k);
  }

  // Writes this tile's feature gradients, taking them back through the norm if there is one.
  void write_grads(const Tensor& out) {
    const Index dim = args_.dim;
    const Index pitch = pitch_;
    const bool normed = args_.norm_weight.present;
    T* to = row_of<T>(out, sample_, position_);
    for (Index p = 0, tile = tile_; p < tile; ++p, to += dim) {
      const float* grad = grads_ + p * pitch;
      const float* standardised = rows_ + p * pitch;
      const float along = along_[p];
      const float inverse = normed ? inverses_[p] : 1;
      for_vectors(dim, [&](Index at, Index count) STATM_INLINED {
        prefetch(to + at);
        store(to + at, normed ? (load(grad + at) - load(standardised + at) * along) * inverse : load(grad + at), count);
      });
    }
  }

  // The means' share of the norm's gradients is the whole sample's, so its first span takes it.
  void finish_backward(bool first_span, float* result) {
    clear(result, result_size(args_));
    float* const grad_norm_weight = result + args_.slots * result_pitch(args_);
    float* const grad_norm_bias = grad_norm_weight + result_pitch(args_);
    for (Index i = 0; i < active_count_; ++i) {
      float* const grad_query = result + active_slots_[i] * result_pitch(args_);
      float* const sums = sums_ + i * pitch_;
      copy_row(grad_query, sums, pitch_);
      if (!args_.norm_weight) {
        continue;
      }
      const T* query = row_of<const T>(args_.q, sample_, active_slots_[i]);
      const T* grad_mean = row_of<const T>(args_.grad_output, sample_, active_slots_[i]);
      const float* const mean = row_of<const float>(args_.saved, sample_, active_slots_[i]);
      const float grad_offset = sum_lanes(load(totals_ + i * kLanes));
      const float share = mean[args_.dim] * inverse_total(args_, mean[args_.dim]);
      for_vectors(args_.dim, [&](Index at, Index count) STATM_INLINED {
        const Vec q = load(query + at, count);
        const Vec grad = first_span ? load(grad_mean + at, count) : Vec{};
        const Vec sum = load(sums + at);
        store(grad_norm_weight + at, load(grad_norm_weight + at) + q * sum + grad * load(mean + at, count));
        store(grad_norm_bias + at, load(grad_norm_bias + at) + q * grad_offset + grad * share);
        store(grad_query + at, sum * load(norm_ + at) + grad_offset * load(norm_ + pitch_ + at));
      });
    }
  }

  const Slots& args_;
  const Index pitch_;
  const Dropout no_dropout_;
  Index sample_ = 0;
  Index active_count_ = 0;
  Index* active_slots_;  // the slots that the mask leaves in

  // The current tile of positions.
  Index position_ = 0;  // its first
  Index tile_ = 0;      // how many
  Index lanes_ = 0;     // how many, padded

  // These four hold the active slots' queries first and, in the backward pass, their grad_output after them.
  float* factors_;    // [2 * N, D], from `fold_norm`
  float* offsets_;    // likewise
  float* dots_;       // [2 * N, tile]
  float* attention_;  // [2 * N, tile]: the softmax, then the gradient of its logits

  float* sums_;        // [N, D]: weighted sums of the span's features
  float* totals_;      // [N, kLanes]: sums of the weights
  float* transposed_;  // [D, tile]: the features
  float* rows_;        // [tile, D]: the standardised features
  float* grads_;       // [tile, D]: their gradients
  float* means_;       // [tile]
  float* inverses_;    // [tile]: inverse standard deviations
  float* along_;       // [tile]: each gradient's component along its standardised feature
  float* norm_;        // the norm's weight, then its bias
};

// Runs `pass` on every span, and leaves each sample's sum in its first span's result. Calls `finish(sample, sum)`.
template <class T, class Pass, class Finish>
void sum_over_spans(const Slots& args, Pass pass, Finish finish) {
  const Index spans = larger(1, divide_up(args.positions, kSpan));
  const Index size = SlotWorker<T>::result_size(args);
  Arena sizing;
  sizing.take(args.batch * spans, size);
  const Block block(sizing.used());
  float* const results = reinterpret_cast<float*>(block.data());
  const int threads = threads_for(double(args.batch) * args.positions * args.dim * (args.slots + 8) / 4, args.threads);
  const auto make_worker = [&](Arena& arena) { return SlotWorker<T>(args, arena); };
  parallel_for(args.batch * spans, threads, make_worker, [&](SlotWorker<T>& worker, Index task) {
    (worker.*pass)(task / spans, task % spans * kSpan, results + task * size);
  });
  for (Index sample = 0; sample < args.batch; ++sample) {
    float* const sum = results + sample * spans * size;
    for (Index span = 1; span < spans; ++span) {
      add_row(sum, sum + span * size, size);
    }
    finish(sample, sum);
  }
}

inline void slot_forward(const Slots& args) {
  prefer_huge_pages(args.masks);
  with_dtype(args.dtype, [&](auto element) {
    using T = decltype(element);
    const T* norm_weight = static_cast<const T*>(args.norm_weight.data);
    const T* norm_bias = static_cast<const T*>(args.norm_bias.data);
    sum_over_spans<T>(args, &SlotWorker<T>::forward, [&](Index sample, const float* sums) {
      for (Index slot = 0; slot < args.slots; ++slot, sums += SlotWorker<T>::result_pitch(args)) {
        float* const saved = row_of<float>(args.saved, sample, slot);
        const float total = sums[padded(args.dim)];
        saved[args.dim] = total;
        const float inverse = inverse_total(args, total);
        for_vectors(args.dim, [&](Index at, Index count) STATM_INLINED {
          const Vec mean = load(sums + at) * inverse;
          store(saved + at, mean, count);
          const Vec out =
              norm_weight ? mean * load(norm_weight + at, count) + total * inverse * load(norm_bias + at, count) : mean;
          store(row_of<T>(args.out, sample, slot) + at, out, count);
        });
      }
    });
  });
}

inline void slot_backward(const Slots& args) {
  for (const Tensor* output : {&args.grad_k, &args.grad_v}) {
    prefer_huge_pages(*output);
  }
  with_dtype(args.dtype, [&](auto element) {
    using T = decltype(element);
    const Index pitch = SlotWorker<T>::result_pitch(args);
    const Block block(2 * pitch * sizeof(float));
    float* const grad_norm = reinterpret_cast<float*>(block.data());
    clear(grad_norm, 2 * pitch);
    sum_over_spans<T>(args, &SlotWorker<T>::backward, [&](Index sample, const float* sums) {
      for (Index slot = 0; slot < args.slots; ++slot) {
        unpack_row(row_of<T>(args.grad_q, sample, slot), sums + slot * pitch, args.dim);
      }
      add_row(grad_norm, sums + args.slots * pitch, 2 * pitch);
    });
    if (!args.norm_weight) {
      return;
    }
    unpack_row(static_cast<T*>(args.grad_norm_weight.data), grad_norm, args.dim);
    unpack_row(static_cast<T*>(args.grad_norm_bias.data), grad_norm + pitch, args.dim);
  });
}

}  // namespace statm::STATM_ISA
