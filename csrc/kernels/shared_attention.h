// Attention in which all slots see the same keys: the spatial branch, and the all-slot temporal one.
// The visible keys of one head are gathered into scratch, after which everything is a small matmul.
#pragma once

#include "matrix.h"
#include "parallel.h"
#include "ring.h"
#include "softmax.h"

namespace statm::STATM_ISA {

// kHeadDim is head_dim, or 0 to read it at run time.
template <class T, int kHeadDim>
class SharedAttention {
 public:
  SharedAttention(const TimeSpace& args, Arena& arena, bool backward_pass)
      : args_(args), pitch_(padded(args.head_dim)), queries_(padded(args.slots)) {
    const Index max_keys = larger(args.all_slots ? args.length : 0, 1) * args.slots;
    key_numbers_ = arena.take<Index>(max_keys);
    row_keys_ = arena.take<std::uint32_t>(queries_);
    transposed_ = arena.take(pitch_, queries_);
    keys_ = arena.take(max_keys, pitch_);
    values_ = arena.take(max_keys, pitch_);
    weights_ = arena.take(max_keys, queries_);
    grad_weights_ = arena.take(backward_pass ? max_keys : 0, queries_);
    rows_ = arena.take(backward_pass ? args.slots : 0, pitch_);
  }

  Lookahead lookahead;

  // Writes a padded row for each slot, `out_pitch` apart.
  void forward(const Branch<T>& branch, Index head, float* out, Index out_pitch) {
    prepare(branch, head).forward();
    if (args_.window && !values_are_finite()) {  // a weight of zero would not keep NaN from the rows that cannot see it
      for (Index row = 0; row < args_.slots; ++row) {
        const Index first = larger(0, row - args_.window + 1);
        const LeftOperand weights{.data = weights_ + first * queries_ + row, .row_stride = 1, .inner_stride = queries_};
        SmallMatmul{.out = out + row * out_pitch,
                    .out_pitch = out_pitch,
                    .left = weights,
                    .right = value_rows_ + first * value_pitch_,
                    .right_pitch = value_pitch_,
                    .rows = 1,
                    .inner = row - first + 1,
                    .columns = pitch_}
            .compute();
      }
      return;
    }
    SmallMatmul{.out = out,
                .out_pitch = out_pitch,
                .left = {.data = weights_, .row_stride = 1, .inner_stride = queries_},
                .right = value_rows_,
                .right_pitch = value_pitch_,
                .rows = args_.slots,
                .inner = key_count_,
                .columns = pitch_,
                .lookahead = &lookahead}
        .compute();
  }

  void backward(const Branch<T>& branch, Index head, const BranchGrads<T>& grads) {
    const Softmax softmax = prepare(branch, head);
    dot_each_slot(grad_weights_, {.data = value_rows_, .row_stride = value_pitch_, .inner_stride = 1},
                  grads.grad_output, head);
    softmax.backward(grad_weights_);
    SmallMatmul{.out = rows_,
                .out_pitch = pitch_,
                .left = {.data = grad_weights_, .row_stride = 1, .inner_stride = queries_},
                .right = key_rows_,
                .right_pitch = key_pitch_,
                .rows = args_.slots,
                .inner = key_count_,
                .columns = pitch_,
                .lookahead = &lookahead}
        .compute();
    for (Index slot = 0; slot < args_.slots; ++slot) {
      unpack_row(grads.query.row(0, slot, head), rows_ + slot * pitch_, head_dim());
    }
    sum_over_queries(grads.keys, grad_weights_, branch.query, branch.ring, head);
    sum_over_queries(grads.values, weights_, grads.grad_output, branch.ring, head);
  }

 private:
  Index head_dim() const { return kHeadDim ? kHeadDim : args_.head_dim; }

  bool values_are_finite() const {
    Bits not_zero{};
    for (Index key = 0; key < key_count_; ++key) {
      for (Index at = 0; at < pitch_; at += kLanes) {
        not_zero |= Bits(load(value_rows_ + key * value_pitch_ + at) * 0.f) << 1;
      }
    }
    return sum_lanes(not_zero ? splat(1) : Vec{}) == 0;
  }

  // Gathers the visible keys and values of one head, and leaves the scores [keys, slots] in `weights_`.
  Softmax prepare(const Branch<T>& branch, Index head) {
    const Tensor& mask = args_.slot_mask;
    const auto* visible = mask ? static_cast<const std::uint8_t*>(mask.data) + branch.sample * mask.stride[0] : nullptr;
    const Index head_dim = this->head_dim();
    key_count_ = 0;
    key_rows_ = keys_;
    value_rows_ = values_;
    key_pitch_ = value_pitch_ = pitch_;
    if constexpr (kHeadDim && std::is_same_v<T, float>) {
      if (branch.kind == kSpace && !visible) {  // whole vectors of floats, evenly spaced: they can be read in place
        key_rows_ = branch.keys.row(0, 0, head);
        key_pitch_ = branch.keys.slot_stride;
        value_rows_ = branch.values.row(0, 0, head);
        value_pitch_ = branch.values.slot_stride;
        for (; key_count_ < args_.slots; ++key_count_) {
          key_numbers_[key_count_] = key_count_;
        }
      }
    }
    for (Index frame = 0; key_rows_ == keys_ && frame < branch.ring.filled; ++frame) {
      const Index age = branch.ring.age(frame);
      for (Index slot = 0; slot < args_.slots; ++slot) {
        if (visible && !visible[slot]) {
          continue;
        }
        float* key = keys_ + key_count_ * pitch_;
        float* value = values_ + key_count_ * pitch_;
        pack_row(key, branch.keys.row(frame, slot, head), head_dim);
        pack_row(value, branch.values.row(frame, slot, head), head_dim);
        if (branch.age_keys.data) {
          add_row(key, branch.age_keys.row(age, 0, head), head_dim);
        }
        if (branch.age_values.data) {
          add_row(value, branch.age_values.row(age, 0, head), head_dim);
        }
        key_numbers_[key_count_++] = frame * args_.slots + slot;
      }
    }
    for (Index slot = 0; args_.dropout.active && slot < queries_; ++slot) {
      row_keys_[slot] = dropout_row_key(args_.dropout, (branch.sample * args_.slots + slot) * args_.heads + head);
    }
    dot_each_slot(weights_, {.data = key_rows_, .row_stride = key_pitch_, .inner_stride = 1}, branch.query, head);
    return {.weights = weights_,
            .keys = key_count_,
            .queries = queries_,
            .scale = args_.scale,
            .dropout = args_.dropout,
            .row_keys = row_keys_,
            .key_numbers = key_numbers_,
            .branch = branch.kind,
            .window = args_.window};
  }

  // out[key, slot] = entries[key] . frame[slot]
  void dot_each_slot(float* out, const LeftOperand& entries, const View<const T>& frame, Index head) {
    pack_transposed(transposed_, frame.row(0, 0, head), frame.slot_stride, args_.slots, head_dim());
    SmallMatmul{.out = out,
                .out_pitch = queries_,
                .left = entries,
                .right = transposed_,
                .right_pitch = queries_,
                .rows = key_count_,
                .inner = head_dim(),
                .columns = queries_,
                .lookahead = &lookahead}
        .compute();
  }

  // out[key] = the sum over slots of factors[key, slot] * frame[slot], and zeros for keys that were not seen.
  void sum_over_queries(const View<T>& out, const float* factors, const View<const T>& frame, const Ring& ring,
                        Index head) {
    const Index head_dim = this->head_dim();
    for (Index slot = 0; slot < args_.slots; ++slot) {
      pack_row(rows_ + slot * pitch_, frame.row(0, slot, head), head_dim);
    }
    float* const sums = values_;  // which are no longer needed
    SmallMatmul{.out = sums,
                .out_pitch = pitch_,
                .left = {.data = factors, .row_stride = queries_, .inner_stride = 1},
                .right = rows_,
                .right_pitch = pitch_,
                .rows = key_count_,
                .inner = args_.slots,
                .columns = pitch_,
                .lookahead = &lookahead}
        .compute();
    for (Index position = 0, key = 0; position < ring.length; ++position) {
      for (Index slot = 0; slot < args_.slots; ++slot) {
        T* const row = out.row(position, slot, head);
        if (key < key_count_ && key_numbers_[key] == position * args_.slots + slot) {
          unpack_row(row, sums + key++ * pitch_, head_dim);
        } else {
          clear(row, head_dim);
        }
      }
    }
  }

  const TimeSpace& args_;
  const Index pitch_;    // head_dim, padded
  const Index queries_;  // slots, padded
  Index key_count_ = 0;  // how many keys are visible

  // Where the keys and values are read: `keys_` and `values_`, or the inputs themselves.
  const float* key_rows_ = nullptr;
  const float* value_rows_ = nullptr;
  Index key_pitch_ = 0;
  Index value_pitch_ = 0;

  Index* key_numbers_;              // [keys]: frame * slots + slot
  std::uint32_t* row_keys_;         // [slots]: dropout's hash of each query
  float* transposed_;               // [E, slots]
  float *keys_, *values_;           // [keys, E]
  float *weights_, *grad_weights_;  // [keys, slots]
  float* rows_;                     // [slots, E]
};

}  // namespace statm::STATM_ISA
