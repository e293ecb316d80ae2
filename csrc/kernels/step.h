// A training step's attention: the op's, with the ring's update in the same task, while the sample is in cache.
#pragma once

#include "time_space.h"

namespace statm::STATM_ISA {

// Negative counts stand for 0, and the largest stays put.
inline Index counted(Index count, Index more) { return smaller(larger(count, 0), INT64_MAX - more) + more; }

inline void step_forward(const TimeSpace& a, const Append& append, const TimeSpaceOutputs& outputs) {
  auto* const counts = static_cast<std::int64_t*>(a.counts.data);
  const auto* const old_counts = static_cast<const std::int64_t*>(append.old_counts.data);
  for (Index sample = 0; sample < a.batch; ++sample) counts[sample] = counted(old_counts ? old_counts[sample] : 0, 1);
  for (const Tensor* ring : {&a.keys, &a.values}) prefer_huge_pages(*ring);

  for_each_task(a, false, [&](auto& worker, Index sample, Index head, Index heads) {
    const Index newest = Ring::of(a, sample).newest, old_length = append.old_keys.shape[1], width = heads * a.width;
    const auto copy = [&](View<float> ring, View<const float> old, View<const float> frame) {
      for (Index position = 0; position < a.length; ++position) {
        for (Index slot = 0; slot < a.slots; ++slot) {
          float* const to = ring.row(position, slot, head);
          if (position == newest) copy_row(to, frame.row(0, slot, head), width);
          else if (position < old_length) copy_row(to, old.row(position, slot, head), width);
          else clear(to, width);
        }
      }
    };
    copy({a.keys, sample}, {append.old_keys, sample}, {append.k_time, sample});
    copy({a.values, sample}, {append.old_values, sample}, {append.v_time, sample});
    worker.forward(sample, head, heads, outputs);
  });
}

inline void step_backward(const TimeSpace& a, const TimeSpaceGrads& d, const AppendGrads& append) {
  for (const Tensor* ring : {&d.keys, &d.values}) prefer_huge_pages(*ring);
  for_each_task(a, true, [&](auto& worker, Index sample, Index first_head, Index heads) {
    worker.backward(sample, first_head, heads, d);
    // Add what later steps found for the new ring, and move the new frame's share out. That leaves the old ring's.
    const Share share = own_past_share(a, first_head, heads);
    const Index newest = Ring::of(a, sample).newest, width = a.width, end = share.first_slot + share.slots;
    const auto split = [&](View<float> ring, View<const float> later, View<float> frame) {
      for (Index position = 0; later.data && position < a.length; ++position) {
        for (Index slot = share.first_slot; slot < end; ++slot) {
          for (Index head = 0; head < a.heads; ++head) {
            float* const to = ring.row(position, slot, head);
            const float* const from = later.row(position, slot, head);
            for_vectors(width, [&](Index at, Index count) STATM_INLINED { store(to + at, load(to + at, count) + load(from + at, count), count); });
          }
        }
      }
      for (Index slot = share.first_slot; slot < end; ++slot) {
        copy_row(frame.row(0, slot, 0), ring.row(newest, slot, 0), a.heads * width);
        clear(ring.row(newest, slot, 0), a.heads * width);
      }
    };
    split({d.keys, sample}, {append.later_keys, sample}, {append.k_time, sample});
    split({d.values, sample}, {append.later_values, sample}, {append.v_time, sample});
  });
}

}  // namespace statm::STATM_ISA
