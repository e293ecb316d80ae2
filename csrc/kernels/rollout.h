// The STATM block in inference, from a clip [B, frames, N, D] to predictions [B, steps, N, D].
// A task takes a few samples through all their steps.
//
// Activations are [features, tokens], a lane for each slot of each sample. Weights are then the broadcast operand of a
// matmul and are read where they lie, and a norm needs no sum across lanes. Attention gets rows, by transposition.
#pragma once

#include "step.h"

namespace statm::STATM_ISA {

template <class Attention>
class RolloutWorker {
 public:
  RolloutWorker(const Rollout& args, Index max_samples, Arena& arena)
      : args_(args),
        task_(args.attention),
        qkv_(task_.heads * task_.head_dim),
        attention_(task_, task_.heads, arena, false) {
    const Index lanes = padded(max_samples * task_.slots);
    const Index dim = padded(args.dim);
    for (float** matrix : {&x_, &normed_, &space_, &time_, &slot_rows_}) {
      *matrix = arena.take(dim, lanes);
    }
    wide_ = arena.take(padded(larger(qkv_, args.hidden)), lanes);
    for (float*& rows : rows_) {
      rows = arena.take(lanes, padded(qkv_));
    }
    statistics_ = arena.take(2, lanes);
    task_.counts.data = arena.take<std::int64_t>(max_samples);
    task_.q = frame(rows_[kSpaceQuery]);
    task_.k = frame(rows_[kSpaceKey]);
    task_.v = frame(rows_[kSpaceValue]);
    task_.q_time = frame(rows_[kTimeQuery]);
  }

  void run(Index first, Index samples) {
    const TimeSpace& whole = args_.attention;
    samples_ = samples;
    tokens_ = samples * task_.slots;
    lanes_ = padded(tokens_);
    task_.keys.data = View<float>(whole.keys, first).data;
    task_.values.data = View<float>(whole.values, first).data;
    if (task_.slot_mask) {
      task_.slot_mask.data = static_cast<char*>(whole.slot_mask.data) + first * task_.slot_mask.stride[0];
    }
    auto* const counts = static_cast<std::int64_t*>(task_.counts.data);
    auto* const total_counts = static_cast<std::int64_t*>(whole.counts.data) + first;

    for (Index t = larger(args_.frames - task_.length, 0); t < args_.frames + args_.steps - 1; ++t) {
      if (t < args_.frames) {
        for (Index token = 0; token < tokens_; ++token) {
          pack_row(slot_row(token), row_of(args_.clip, first, t, token), args_.dim);
        }
        pack_transposed(x_, slot_rows_, padded(args_.dim), tokens_, args_.dim);
      }
      for (Index sample = 0; sample < samples; ++sample) {
        counts[sample] = add_to_count(total_counts[sample], t + 1);
      }
      append_to_ring();
      if (t < args_.frames - 1) {
        continue;
      }
      predict();
      pack_transposed(slot_rows_, x_, lanes_, args_.dim, tokens_);
      for (Index token = 0; token < tokens_; ++token) {
        unpack_row(row_of(args_.out, first, t - (args_.frames - 1), token), slot_row(token), args_.dim);
      }
    }
    for (Index sample = 0; sample < samples; ++sample) {
      total_counts[sample] = counts[sample];
    }
  }

 private:
  Tensor frame(float* rows) const {
    return {.present = true,
            .data = rows,
            .dtype = Dtype::Float32,
            .ndim = 4,
            .stride = {task_.slots * padded(qkv_), padded(qkv_), task_.head_dim, 1}};
  }
  float* slot_row(Index token) const { return slot_rows_ + token * padded(args_.dim); }
  float* row_of(const Tensor& clip, Index first, Index t, Index token) const {
    return clip.floats() + (first + token / task_.slots) * clip.stride[0] + t * clip.stride[1] +
           token % task_.slots * clip.stride[2];
  }

  // Writes the key and value of the frame in `x_` to the ring.
  void append_to_ring() {
    const float* entry = sublayer_input(args_.memory_norm);
    for (const int block : {kTimeKey, kTimeValue}) {
      project(block, entry);
      for (Index sample = 0; sample < samples_; ++sample) {
        const View<float> ring(block == kTimeKey ? task_.keys : task_.values, sample);
        const Index newest = Ring::of(task_, sample).newest;
        for (Index slot = 0; slot < task_.slots; ++slot) {
          copy_row(ring.row(newest, slot, 0), rows_[block] + (sample * task_.slots + slot) * padded(qkv_), qkv_);
        }
      }
    }
  }

  // Replaces the frame in `x_` by the next: attention, the residuals and norms, then the MLP.
  void predict() {
    const float* space_input = sublayer_input(args_.space_norm);
    for (const int block : {kSpaceQuery, kSpaceKey, kSpaceValue}) {
      project(block, space_input);
    }
    project(kTimeQuery, sublayer_input(args_.time_norm));
    // The new key and value are in the ring by now, so their rows can take the outputs of attention.
    float* const space_rows = rows_[kTimeKey];
    float* const time_rows = rows_[kTimeValue];
    for (Index sample = 0; sample < samples_; ++sample) {
      attention_.forward(sample, 0, task_.heads, {.out = frame(time_rows), .out_space = frame(space_rows)});
    }
    pack_transposed(wide_, space_rows, padded(qkv_), tokens_, qkv_);
    linear(space_, args_.space_out, wide_, 0, args_.dim);
    pack_transposed(wide_, time_rows, padded(qkv_), tokens_, qkv_);
    linear(time_, args_.time_out, wide_, 0, args_.dim);

    add(space_, x_);
    if (!args_.single_residual) {
      add(time_, x_);
    }
    if (!args_.pre_norm && !args_.single_residual) {
      normalise(space_, args_.space_norm);
      normalise(time_, args_.time_norm);
    }
    copy_row(x_, space_, args_.dim * lanes_);
    add(x_, time_);
    if (!args_.pre_norm && args_.single_residual) {
      normalise(x_, args_.space_norm);
    }

    linear(wide_, args_.mlp_in, sublayer_input(args_.mlp_norm), 0, args_.hidden);
    for (Index at = 0; at < args_.hidden * lanes_; at += kLanes) {
      store(wide_ + at, relu(load(wide_ + at)));
    }
    linear(space_, args_.mlp_out, wide_, 0, args_.dim);
    add(x_, space_);
    if (!args_.pre_norm) {
      normalise(x_, args_.mlp_norm);
    }
  }

  // The input of a sublayer: x, through `norm` if norms come first.
  const float* sublayer_input(const Rollout::Layer& norm) {
    if (!args_.pre_norm) {
      return x_;
    }
    copy_row(normed_, x_, args_.dim * lanes_);
    normalise(normed_, norm);
    return normed_;
  }

  // Computes one `Projection` of `input`, into `rows_`.
  void project(int block, const float* input) {
    linear(wide_, args_.in_proj, input, block * qkv_, qkv_);
    pack_transposed(rows_[block], wide_, lanes_, qkv_, tokens_);
  }

  // out[rows, tokens] = weight @ input + bias, for `rows` of the layer's outputs from `first` on.
  void linear(float* out, const Rollout::Layer& layer, const float* input, Index first, Index rows) const {
    const Index inner = layer.weight.shape[1];
    const Index lanes = lanes_;
    for (Index row = 0; row < rows; ++row) {
      const Vec bias = splat(layer.bias.floats()[first + row]);
      for (Index lane = 0; lane < lanes; lane += kLanes) {
        store(out + row * lanes + lane, bias);
      }
    }
    SmallMatmul{.out = out,
                .out_pitch = lanes,
                .left = {.data = layer.weight.floats() + first * inner, .row_stride = inner, .inner_stride = 1},
                .right = input,
                .right_pitch = lanes,
                .rows = rows,
                .inner = inner,
                .columns = lanes,
                .accumulate = true}
        .compute();
  }

  void add(float* to, const float* from) const { add_row(to, from, args_.dim * lanes_); }

  void normalise(float* x, const Rollout::Layer& norm) const {
    const Index lanes = lanes_;
    float* const inverses = statistics_ + lanes;
    centre_columns(x, args_.dim, lanes, args_.eps, statistics_, inverses);
    for (Index row = 0; row < args_.dim; ++row, x += lanes) {
      const Vec weight = splat(norm.weight.floats()[row]);
      const Vec bias = splat(norm.bias.floats()[row]);
      for (Index lane = 0; lane < lanes; lane += kLanes) {
        store(x + lane, multiply_add(load(x + lane) * load(inverses + lane), weight, bias));
      }
    }
  }

  const Rollout& args_;
  TimeSpace task_;   // for the task's samples
  const Index qkv_;  // heads * head_dim
  Attention attention_;
  Index samples_ = 0;
  Index tokens_ = 0;                     // samples * slots
  Index lanes_ = 0;                      // tokens, padded
  float *x_, *normed_, *space_, *time_;  // [D, tokens]
  float* slot_rows_;                     // [tokens, D]
  float* wide_;                          // [heads * head_dim or hidden, tokens]
  float* statistics_;                    // [2, tokens]: means and inverse standard deviations
  float* rows_[kProjections];            // each [tokens, heads * head_dim]
};

// The number of samples per task that gives the busiest thread the fewest lanes, with activations that stay in cache.
inline Index samples_per_task(Index batch, Index slots, int threads) {
  constexpr Index kMaxTokens = 128;
  Index best = 1;
  Index least = INT64_MAX;
  for (Index samples = 1; samples <= batch && (samples == 1 || samples * slots <= kMaxTokens); ++samples) {
    // Each task also reads all the weights, which costs about one more vector of lanes.
    const Index cost = divide_up(divide_up(batch, samples), threads) * (padded(samples * slots) + kLanes / 2);
    if (cost < least) {
      best = samples;
      least = cost;
    }
  }
  return best;
}

inline void rollout(const Rollout& args) {
  const TimeSpace& attention = args.attention;
  for (const Tensor* output : {&args.out, &attention.keys, &attention.values}) {
    if (args.steps > 1) {
      prefer_huge_pages(*output);
    }
  }
  const int threads = threads_for(double(attention.batch) * attention.slots * args.steps * args.dim *
                                      (attention.heads * attention.head_dim + args.hidden),
                                  attention.threads);
  const Index samples = samples_per_task(attention.batch, attention.slots, threads);
  with_head_dim<float>(attention.head_dim, [&](auto* type) {
    using Worker = RolloutWorker<std::remove_pointer_t<decltype(type)>>;
    const auto make_worker = [&](Arena& arena) { return Worker(args, samples, arena); };
    parallel_for(divide_up(attention.batch, samples), threads, make_worker, [&](Worker& worker, Index task) {
      worker.run(task * samples, smaller(samples, attention.batch - task * samples));
    });
  });
}

}  // namespace statm::STATM_ISA
