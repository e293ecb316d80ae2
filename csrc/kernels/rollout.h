// The block in inference. A task takes a few samples through all their steps.
//
// Activations are [features, tokens], a lane for each slot of each sample. Weights are then the broadcast factor of a
// product and are read where they lie, and a norm needs no sum across lanes. Attention gets rows, by transposition.
#pragma once

#include "step.h"

namespace statm::STATM_ISA {

template <class Attention>
class RolloutWorker {
 public:
  RolloutWorker(const Rollout& r, Index most_samples, Arena& arena)
      : r_(r), a_(r.attention), qkv_(a_.heads * a_.width), attention_(a_, a_.heads, arena, false) {
    const Index lanes = padded(most_samples * a_.slots), dim = padded(r.dim);
    for (float** matrix : {&x_, &normed_, &space_, &time_, &slot_rows_}) *matrix = arena.take(dim, lanes);
    wide_ = arena.take(padded(larger(qkv_, r.hidden)), lanes);
    for (float*& rows : rows_) rows = arena.take(lanes, padded(qkv_));
    statistics_ = arena.take(2, lanes);
    a_.counts.data = arena.take<std::int64_t>(most_samples);
    a_.q = frame(rows_[0]), a_.k = frame(rows_[1]), a_.v = frame(rows_[2]), a_.q_time = frame(rows_[3]);
  }

  void run(Index first, Index samples) {
    const TimeSpace& whole = r_.attention;
    samples_ = samples, tokens_ = samples * a_.slots, lanes_ = padded(tokens_);
    a_.keys.data = View<float>(whole.keys, first).data, a_.values.data = View<float>(whole.values, first).data;
    if (a_.slot_mask) a_.slot_mask.data = static_cast<char*>(whole.slot_mask.data) + first * a_.slot_mask.stride[0];
    auto *const counts = static_cast<std::int64_t*>(a_.counts.data), *const given = static_cast<std::int64_t*>(whole.counts.data) + first;

    for (Index t = larger(r_.frames - a_.length, 0); t < r_.frames + r_.steps - 1; ++t) {
      if (t < r_.frames) {
        for (Index token = 0; token < tokens_; ++token) pack_row(slot_row(token), row_of(r_.clip, first, t, token), r_.dim);
        pack_transposed(x_, slot_rows_, padded(r_.dim), tokens_, r_.dim);
      }
      for (Index sample = 0; sample < samples; ++sample) counts[sample] = counted(given[sample], t + 1);
      remember();
      if (t < r_.frames - 1) continue;
      predict();
      pack_transposed(slot_rows_, x_, lanes_, r_.dim, tokens_);
      for (Index token = 0; token < tokens_; ++token) unpack_row(row_of(r_.out, first, t - (r_.frames - 1), token), slot_row(token), r_.dim);
    }
    for (Index sample = 0; sample < samples; ++sample) given[sample] = counts[sample];
  }

 private:
  Tensor frame(float* rows) const {
    return {true, rows, Dtype::Float32, 4, {}, {a_.slots * padded(qkv_), padded(qkv_), a_.width, 1}};
  }
  float* slot_row(Index token) const { return slot_rows_ + token * padded(r_.dim); }
  float* row_of(const Tensor& clip, Index first, Index t, Index token) const {
    return clip.floats() + (first + token / a_.slots) * clip.stride[0] + t * clip.stride[1] + token % a_.slots * clip.stride[2];
  }

  void remember() {
    const float* entry = before(r_.memory_norm);
    for (const int block : {4, 5}) {
      project(block, entry);
      for (Index sample = 0; sample < samples_; ++sample) {
        const View<float> ring(block == 4 ? a_.keys : a_.values, sample);
        const Index newest = Ring::of(a_, sample).newest;
        for (Index slot = 0; slot < a_.slots; ++slot)
          copy_row(ring.row(newest, slot, 0), rows_[block] + (sample * a_.slots + slot) * padded(qkv_), qkv_);
      }
    }
  }

  void predict() {
    const float* across = before(r_.space_norm);
    for (const int block : {0, 1, 2}) project(block, across);
    project(3, before(r_.time_norm));
    for (Index sample = 0; sample < samples_; ++sample) attention_.forward(sample, 0, a_.heads, {frame(rows_[5]), frame(rows_[4])});
    pack_transposed(wide_, rows_[4], padded(qkv_), tokens_, qkv_);
    linear(space_, r_.space, wide_, 0, r_.dim);
    pack_transposed(wide_, rows_[5], padded(qkv_), tokens_, qkv_);
    linear(time_, r_.time, wide_, 0, r_.dim);

    add(space_, x_);
    if (!r_.single_residual) add(time_, x_);
    if (!r_.pre_norm && !r_.single_residual) normalise(space_, r_.space_norm), normalise(time_, r_.time_norm);
    copy_row(x_, space_, r_.dim * lanes_);
    add(x_, time_);
    if (!r_.pre_norm && r_.single_residual) normalise(x_, r_.space_norm);

    linear(wide_, r_.up, before(r_.mlp_norm), 0, r_.hidden);
    for (Index at = 0; at < r_.hidden * lanes_; at += kLanes) store(wide_ + at, relu(load(wide_ + at)));
    linear(space_, r_.down, wide_, 0, r_.dim);
    add(x_, space_);
    if (!r_.pre_norm) normalise(x_, r_.mlp_norm);
  }

  // The input of a part: x, through `norm` if norms come first.
  const float* before(const Rollout::Pair& norm) {
    if (!r_.pre_norm) return x_;
    copy_row(normed_, x_, r_.dim * lanes_);
    normalise(normed_, norm);
    return normed_;
  }

  void project(int block, const float* input) {
    linear(wide_, r_.in, input, block * qkv_, qkv_);
    pack_transposed(rows_[block], wide_, lanes_, qkv_, tokens_);
  }

  void linear(float* out, const Rollout::Pair& layer, const float* input, Index first, Index rows) const {
    const Index inner = layer.weight.shape[1], lanes = lanes_;
    for (Index row = 0; row < rows; ++row) {
      const Vec bias = splat(layer.bias.floats()[first + row]);
      for (Index lane = 0; lane < lanes; lane += kLanes) store(out + row * lanes + lane, bias);
    }
    Product{out, lanes, {layer.weight.floats() + first * inner, inner, 1}, input, lanes, rows, inner, lanes, true}.compute();
  }

  void add(float* to, const float* from) const { add_row(to, from, r_.dim * lanes_); }

  void normalise(float* x, const Rollout::Pair& norm) const {
    const Index lanes = lanes_;
    float* const inverses = statistics_ + lanes;
    centre_columns(x, r_.dim, lanes, r_.eps, statistics_, inverses);
    for (Index row = 0; row < r_.dim; ++row, x += lanes) {
      const Vec gain = splat(norm.weight.floats()[row]), shift = splat(norm.bias.floats()[row]);
      for (Index lane = 0; lane < lanes; lane += kLanes)
        store(x + lane, multiply_add(load(x + lane) * load(inverses + lane), gain, shift));
    }
  }

  const Rollout& r_;
  TimeSpace a_;  // for the task's samples
  const Index qkv_;
  Attention attention_;
  Index samples_ = 0, tokens_ = 0, lanes_ = 0;
  float *x_, *normed_, *space_, *time_, *slot_rows_, *wide_, *statistics_;
  float* rows_[6];  // the projections; the last two then take the attentions' outputs
};

// The number of samples per task that gives the busiest thread the fewest lanes, with activations that stay in cache.
inline Index samples_per_task(Index batch, Index slots, int threads) {
  constexpr Index kMostTokens = 128;
  Index best = 1, least = INT64_MAX;
  for (Index samples = 1; samples <= batch && (samples == 1 || samples * slots <= kMostTokens); ++samples) {
    // Each task also reads all the weights, which costs about one more vector of lanes.
    const Index cost = divide_up(divide_up(batch, samples), threads) * (padded(samples * slots) + kLanes / 2);
    if (cost < least) best = samples, least = cost;
  }
  return best;
}

inline void rollout(const Rollout& r) {
  const TimeSpace& a = r.attention;
  for (const Tensor* output : {&r.out, &a.keys, &a.values})
    if (r.steps > 1) prefer_huge_pages(*output);
  const int threads = threads_for(double(a.batch) * a.slots * r.steps * r.dim * (a.heads * a.width + r.hidden), a.threads);
  const Index samples = samples_per_task(a.batch, a.slots, threads);
  with_width<float>(a.width, [&](auto* type) {
    using Worker = RolloutWorker<std::remove_pointer_t<decltype(type)>>;
    const auto make_worker = [&](Arena& arena) { return Worker(r, samples, arena); };
    parallel_for(divide_up(a.batch, samples), threads, make_worker, [&](Worker& worker, Index task) {
      worker.run(task * samples, smaller(samples, a.batch - task * samples));
    });
  });
}

}  // namespace statm::STATM_ISA
