// A training step's attention: appends the frame [B, N, H, E] to a copy of the ring [B, L, N, H, E], then runs
// time-space attention. One task does both, while the sample is in cache.
#pragma once

#include "time_space.h"

namespace statm::STATM_ISA {

// Negative counts stand for 0, and the largest stays put.
inline Index add_to_count(Index count, Index more) { return smaller(larger(count, 0), INT64_MAX - more) + more; }

inline void step_forward(const TimeSpace& args, const Append& append, const TimeSpaceOutputs& outputs) {
  auto* const counts = static_cast<std::int64_t*>(args.counts.data);
  const auto* const old_counts = static_cast<const std::int64_t*>(append.old_counts.data);
  for (Index sample = 0; sample < args.batch; ++sample) {
    counts[sample] = add_to_count(old_counts ? old_counts[sample] : 0, 1);
  }
  for (const Tensor* ring : {&args.keys, &args.values}) {
    prefer_huge_pages(*ring);
  }

  for_each_task(args, false, [&](auto& worker, Index sample, Index head, Index heads) {
    const Index newest = Ring::of(args, sample).newest;
    const Index old_length = append.old_keys.shape[1];
    const Index columns = heads * args.head_dim;
    const auto copy = [&](View<float> ring, View<const float> old, View<const float> frame) {
      for (Index position = 0; position < args.length; ++position) {
        for (Index slot = 0; slot < args.slots; ++slot) {
          float* const to = ring.row(position, slot, head);
          if (position == newest) {
            copy_row(to, frame.row(0, slot, head), columns);
          } else if (position < old_length) {
            copy_row(to, old.row(position, slot, head), columns);
          } else {
            clear(to, columns);
          }
        }
      }
    };
    copy({args.keys, sample}, {append.old_keys, sample}, {append.k_time, sample});
    copy({args.values, sample}, {append.old_values, sample}, {append.v_time, sample});
    worker.forward(sample, head, heads, outputs);
  });
}

inline void step_backward(const TimeSpace& args, const TimeSpaceGrads& grads, const AppendGrads& append) {
  for (const Tensor* ring : {&grads.keys, &grads.values}) {
    prefer_huge_pages(*ring);
  }
  for_each_task(args, true, [&](auto& worker, Index sample, Index first_head, Index heads) {
    worker.backward(sample, first_head, heads, grads);
    // Add the new ring's gradient from later steps, and move the new frame's share out. That leaves the old ring's.
    const Share share = own_past_share(args, first_head, heads);
    const Index newest = Ring::of(args, sample).newest;
    const Index head_dim = args.head_dim;
    const Index end = share.first_slot + share.slots;
    const auto split = [&](View<float> ring, View<const float> later, View<float> frame) {
      for (Index position = 0; later.data && position < args.length; ++position) {
        for (Index slot = share.first_slot; slot < end; ++slot) {
          for (Index head = 0; head < args.heads; ++head) {
            float* const to = ring.row(position, slot, head);
            const float* const from = later.row(position, slot, head);
            for_vectors(head_dim, [&](Index at, Index count) STATM_INLINED {
              store(to + at, load(to + at, count) + load(from + at, count), count);
            });
          }
        }
      }
      for (Index slot = share.first_slot; slot < end; ++slot) {
        copy_row(frame.row(0, slot, 0), ring.row(newest, slot, 0), args.heads * head_dim);
        clear(ring.row(newest, slot, 0), args.heads * head_dim);
      }
    };
    split({grads.keys, sample}, {append.later_keys, sample}, {append.k_time, sample});
    split({grads.values, sample}, {append.later_values, sample}, {append.v_time, sample});
  });
}

}  // namespace statm::STATM_ISA
